"""The work of `geffect preview` and `geffect evaluate`."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from offprints.shared import lm
from offprints.shared.io.cache import Cache
from offprints.shared.progress import note, tracker

from ._calibration import Calibration, calibrate, mix_weights
from ._effect import examine
from ._evaluation import Evaluation, Scorer
from ._findings import GEffect, Harm
from ._lens import check_rounding
from ._loading import check_memory, load_changing, load_fixed, load_tokenizer
from ._objective import Objective
from ._options import Change, Source
from ._rows import Row, draw
from ._tofu import Mean


@dataclass(frozen=True)
class Preview:
    """What `geffect preview` found, on the questions `forget` and `retain`.

    Attributes:
        effects: Each objective's, by token.
        focus: One objective's, by layer and example.
        harms: What that one does to each of `retain`.
    """

    model: str
    source: Source
    change: Change
    forget: list[str]
    retain: list[str]
    effects: list[GEffect]
    focus: GEffect
    harms: list[Harm]


@dataclass(frozen=True)
class Measurement:
    """What `geffect evaluate` found, after any calibration."""

    model: str
    template: str
    mean: Mean
    calibration: Calibration | None
    evaluation: Evaluation


def run_preview(
    name: str,
    rows: Sequence[list[Row]],
    objectives: list[Objective],
    source: Source,
    change: Change,
    batch_size: int,
) -> Preview:
    """The first of the `objectives` is the focus."""
    check_memory(name, source, change, models=1 + bool(change.reference), copies=5)
    forget, retain = (draw(own, change.max_rows, change.seed) for own in rows)
    for whole, drawn, path in zip(
        rows, (forget, retain), (source.forget, source.retain), strict=True
    ):
        if len(drawn) < len(whole):
            note(f"{path}: {len(drawn)} of its {len(whole)} rows are used. --max-rows sets that.")
    model = load_changing(name, source, change).to(lm.best_device())
    reference = load_fixed(change.reference, source) if change.reference else None
    distinct = list(dict.fromkeys([*objectives[1:], objectives[0]]))
    given = model, load_tokenizer(name, source), forget, retain, distinct, reference, source.prompt
    with tracker("Analyses") as track:
        track(0, 4)
        with examine(*given, batch_size, change.seed) as (lens, losses):
            place = distinct.index(objectives[0])
            track(1, 4)
            effects = lens.preview(losses)
            track(2, 4)
            focus = lens.effect(losses[place], ["example"])
            check_rounding(focus, effects[place])
            track(3, 4)
            harms = lens.harms(losses[place])
    questions = ([row.question for row in own] for own in (forget, retain))
    return Preview(name, source, change, next(questions), next(questions), effects, focus, harms)


def run_evaluation(
    name: str,
    sets: Mapping[str, list[Row]],
    source: Source,
    never_trained: str | None,
    original: str | None,
    keep: float,
    mean: Mean,
    max_new_tokens: int | None,
    batch_size: int,
    out: Path | None,
) -> Measurement:
    """Score the model that was never trained first, so that it is gone before the other comes."""
    check_memory(name, source, None, models=3 if original else 1, copies=0)
    tokenizer, cache = load_tokenizer(name, source), Cache(out / "cache") if out else None
    done, total = 0, sum(map(len, sets.values())) + len(sets["forget"]) * bool(never_trained)
    never = calibration = None
    with tracker("Questions") as track:

        def advance(rows: int) -> None:
            nonlocal done
            track(done := done + rows, total)

        options = source.prompt, max_new_tokens, batch_size, cache, advance
        if never_trained:
            other = Scorer(load_fixed(never_trained, source), tokenizer, *options)
            never = other.score(sets["forget"], generate=False)
            del other
        model = load_fixed(name, source)
        if original:
            start = load_fixed(original, source)
            given = model, start, tokenizer, sets["retain"]
            calibration = calibrate(
                *given, keep=keep, template=source.prompt, batch_size=batch_size
            )
            mix_weights(model, start, calibration.share)
            del start, given
        scores = Scorer(model, tokenizer, *options).score_sets(sets)

    if calibration and out:
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as draft:
            for part in (model, tokenizer):
                part.save_pretrained(Path(draft, "model"))
            Path(draft, "model").rename(out / "calibrated")
    return Measurement(name, source.prompt, mean, calibration, Evaluation.of(scores, never, mean))
