"""Read the commands' prompt files and flags into probes."""

import logging
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column

from .._method.probe import Probe, Prompt, prompt_problem
from .options import ScanOptions

logger = logging.getLogger(__name__)


def read_prompts(path: Path) -> list[Prompt]:
    """The lines of a .txt, or the column `prompt` of any other file."""
    prompts = []
    for record in read_column(path, "prompt"):
        if problem := prompt_problem(record.fields["prompt"] or ""):
            raise InputError(f"{record.where}: the prompt {problem}")
        prompts.append(record.fields["prompt"])
    distinct = list({repr(prompt): prompt for prompt in prompts}.values())
    if repeats := len(prompts) - len(distinct):  # They would narrow the intervals for nothing.
        logger.warning("%s: %d repeated prompts are left out.", path, repeats)
    return distinct


def read_probes(options: ScanOptions) -> tuple[Probe, Probe | None]:
    """The probe that chooses the heads, and the one that is held out."""
    probe = Probe(
        read_prompts(options.prompts),
        controls=read_prompts(options.controls) if options.controls else (),
        template=options.template.replace("\\n", "\n"),
        system=options.system,
        chat_template_kwargs=options.chat_template_kwargs,
        target=options.target,
        foil=options.foil,
        phrases=options.phrases,
        shorter_than=options.shorter_than,
        max_new_tokens=options.max_new_tokens,
    )
    if both := [prompt for prompt in probe.controls if prompt in probe.prompts]:
        raise InputError(
            f"{options.controls}: {both[0]!r:.60} is a prompt too. Keep it in one file."
        )
    if options.held_out == 0:
        return probe, None
    generator = random.Random(options.seed)
    prompts, controls = (
        _split(texts, options, generator) for texts in (probe.prompts, probe.controls)
    )
    return (
        replace(probe, prompts=prompts[0], controls=controls[0]),
        replace(probe, prompts=prompts[1], controls=controls[1]),
    )


def _split(
    prompts: Sequence[Prompt], options: ScanOptions, generator: random.Random
) -> tuple[list[Prompt], list[Prompt]]:
    """The prompts that choose the heads, and those that are held out."""
    count = round(len(prompts) * options.held_out) if 0 <= options.held_out <= 1 else 0
    if prompts and not 0 < count < len(prompts):
        raise InputError(
            f"--held-out {options.held_out} of {len(prompts)} prompts leaves one side empty. "
            "Change it, or add prompts."
        )
    held = set(generator.sample(range(len(prompts)), count))
    kept = [prompt for index, prompt in enumerate(prompts) if index not in held]
    return kept, [prompts[index] for index in sorted(held)]


def parse_layers(words: Sequence[str]) -> list[int] | None:
    """The layers that --layers names by numbers and ranges, or None for all layers."""
    layers: list[int] = []
    for word in " ".join(words).replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", word)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"--layers has {word!r}. Give numbers and ranges, such as 3 10-19.")
        layers += span
    return layers or None
