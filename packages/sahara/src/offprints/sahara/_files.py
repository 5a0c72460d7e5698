"""From the commands' files and flags to probes."""

import logging
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column

from ._options import Study
from ._probe import Probe, Prompt, fault_of

logger = logging.getLogger(__name__)


def read_prompts(path: Path) -> list[Prompt]:
    """The lines of a .txt, or the column `prompt` of any other file."""
    prompts = []
    for record in read_column(path, "prompt"):
        if problem := fault_of(record.fields["prompt"] or ""):
            raise InputError(f"{record.where}: the prompt {problem}")
        prompts.append(record.fields["prompt"])
    distinct = list({repr(prompt): prompt for prompt in prompts}.values())
    if repeats := len(prompts) - len(distinct):  # They would narrow the intervals for nothing.
        logger.warning("%s: %d repeated prompts are left out.", path, repeats)
    return distinct


def read_probes(study: Study) -> tuple[Probe, Probe | None]:
    """The probe that chooses the heads, and the one that is held out."""
    probe = Probe(
        read_prompts(study.prompts),
        controls=read_prompts(study.controls) if study.controls else (),
        template=study.template.replace("\\n", "\n"),
        target=study.target,
        foil=study.foil,
        phrases=study.phrases,
        shorter_than=study.shorter_than,
        max_new_tokens=study.max_new_tokens,
    )
    if both := [prompt for prompt in probe.controls if prompt in probe.prompts]:
        raise InputError(f"{study.controls}: {both[0]!r:.60} is a prompt too. Keep it in one file.")
    if study.held_out == 0:
        return probe, None
    generator = random.Random(study.seed)
    prompts, controls = (_split(own, study, generator) for own in (probe.prompts, probe.controls))
    return (
        replace(probe, prompts=prompts[0], controls=controls[0]),
        replace(probe, prompts=prompts[1], controls=controls[1]),
    )


def _split(
    prompts: Sequence[Prompt], study: Study, generator: random.Random
) -> tuple[list[Prompt], list[Prompt]]:
    count = round(len(prompts) * study.held_out) if 0 <= study.held_out <= 1 else 0
    if prompts and not 0 < count < len(prompts):
        raise InputError(
            f"--held-out {study.held_out} of {len(prompts)} prompts leaves one side empty. Change "
            "it, or add prompts."
        )
    held = set(generator.sample(range(len(prompts)), count))
    kept = [prompt for index, prompt in enumerate(prompts) if index not in held]
    return kept, [prompts[index] for index in sorted(held)]


def parse_layers(words: Sequence[str]) -> list[int] | None:
    """Numbers and ranges, or None for all layers."""
    layers: list[int] = []
    for word in " ".join(words).replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", word)
        if not match or not (own := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"--layers has {word!r}. Give numbers and ranges, such as 3 10-19.")
        layers += own
    return layers or None
