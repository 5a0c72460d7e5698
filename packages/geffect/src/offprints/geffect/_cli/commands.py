"""The work of `geffect preview` and `geffect evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from offprints.shared import lm
from offprints.shared.io.cache import Cache
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import note, tracker

from .._math.objective import Objective
from .._math.tofu import Mean
from .._method.analyzer import check_rounding
from .._method.calibration import Calibration, calibrate, mix_weights
from .._method.effect import open_analyzer
from .._method.evaluation import Evaluation, Scorer
from .._method.result import GEffect, Harm
from .._method.rows import Row, subsample
from .load import check_memory, load_for_inference, load_for_training, load_tokenizer
from .options import ChangeFlags, DataFlags


@dataclass(frozen=True)
class Preview:
    """What `geffect preview` found, on the questions `forget` and `retain`.

    Attributes:
        effects: Each objective's, by token.
        focus: One objective's, by layer and example.
        harms: What that one does to each of `retain`.
    """

    model: str
    source: DataFlags
    change: ChangeFlags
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
    source: DataFlags,
    change: ChangeFlags,
    batch_size: int,
) -> Preview:
    """Preview all `objectives`, and split the first by layer and example too."""
    check_memory(name, source, change, models=2 if change.reference else 1, copies=5)
    forget, retain = (subsample(side, change.max_rows, change.seed) for side in rows)
    for whole, drawn, path in zip(
        rows, (forget, retain), (source.forget, source.retain), strict=True
    ):
        if len(drawn) < len(whole):
            note(f"{path}: {len(drawn)} of its {len(whole)} rows are used. --max-rows sets that.")
    model = load_for_training(name, source, change).to(lm.best_device())
    reference = load_for_inference(change.reference, source) if change.reference else None
    distinct = list(dict.fromkeys([*objectives[1:], objectives[0]]))
    given = model, load_tokenizer(name, source), forget, retain, distinct, reference, source.prompt
    with tracker("Analyses") as track:
        track(0, 4)
        with open_analyzer(*given, batch_size, change.seed) as (analyzer, losses):
            place = distinct.index(objectives[0])
            track(1, 4)
            effects = analyzer.preview(losses)
            track(2, 4)
            focus = analyzer.effect(losses[place], ["example"])
            check_rounding(focus, effects[place])
            track(3, 4)
            harms = analyzer.harms(losses[place])
    questions = ([row.question for row in side] for side in (forget, retain))
    return Preview(name, source, change, next(questions), next(questions), effects, focus, harms)


def run_evaluation(
    name: str,
    sets: Mapping[str, list[Row]],
    source: DataFlags,
    never_trained: str | None,
    original: str | None,
    keep: float,
    mean: Mean,
    max_new_tokens: int | None,
    batch_size: int,
    out: Path | None,
) -> Measurement:
    """Evaluate a model, after any calibration. `never_trained` is scored and freed first."""
    check_memory(name, source, None, models=3 if original else 1, copies=0)
    tokenizer, cache = load_tokenizer(name, source), Cache(out / "cache") if out else None
    done, total = 0, sum(map(len, sets.values()))
    if never_trained:
        total += len(sets["forget"])
    never = calibration = None
    with tracker("Questions") as track:

        def advance(rows: int) -> None:
            nonlocal done
            track(done := done + rows, total)

        options = source.prompt, max_new_tokens, batch_size, cache, advance
        if never_trained:
            other = Scorer(load_for_inference(never_trained, source), tokenizer, *options)
            never = other.score(sets["forget"], generate=False)
            del other
        model = load_for_inference(name, source)
        if original:
            start = load_for_inference(original, source)
            given = model, start, tokenizer, sets["retain"]
            calibration = calibrate(
                *given, keep=keep, template=source.prompt, batch_size=batch_size
            )
            mix_weights(model, start, calibration.share)
            del start, given
        scores = Scorer(model, tokenizer, *options).score_sets(sets)

    if calibration and out:
        with replacing_files(out / "calibrated", last="config.json", stale=["[!.]*"]) as draft:
            for part in (model, tokenizer):
                part.save_pretrained(draft)
    return Measurement(name, source.prompt, mean, calibration, Evaluation.of(scores, never, mean))
