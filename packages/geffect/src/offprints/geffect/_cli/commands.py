"""The work of `geffect preview`, `geffect evaluate` and `geffect relearn`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offprints.shared.io.cache import Cache
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import note, tracker

from .._adapters.saved_template import save_template
from .._math.objective import Objective
from .._math.tofu import Mean, Scores
from .._method.analyzer import check_rounding
from .._method.calibration import Calibration, calibrate, mix_weights
from .._method.effect import open_analyzer
from .._method.encoding import Encoder, split_texts
from .._method.evaluation import Evaluation, Scorer
from .._method.forecast import UnreachableTargetError
from .._method.relearning import Relearning, relearn
from .._method.result import GEffect, Harm
from .._method.rows import Row, subsample
from .load import (
    load_for_change,
    load_for_inference,
    open_checkpoint,
    open_for_change,
    with_trained_template,
)
from .options import ChangeFlags, DataFlags

# The gradients of both risks and the objective's, and a byte for each of its signs.
ANALYSIS_COPIES = 3.25


@dataclass(frozen=True)
class Preview:
    """What `geffect preview` found, on the questions `forget` and `retain`.

    Attributes:
        effects: Each objective's, by token.
        focus: One objective's, by layer and example.
        harms: What that one does to each of `retain`, once `target` nats are forgotten. Empty if
            no step forgets that much.
    """

    model: str
    source: DataFlags
    change: ChangeFlags
    forget: list[str]
    retain: list[str]
    effects: list[GEffect]
    focus: GEffect
    target: float
    harms: list[Harm]


@dataclass(frozen=True)
class Measurement:
    """What `geffect evaluate` found, after any calibration."""

    model: str
    template: str
    system: str | None
    chat_template_kwargs: dict[str, Any] | None
    dtype: str
    mean: Mean
    calibration: Calibration | None
    evaluation: Evaluation


@dataclass(frozen=True)
class RelearningRun:
    """What `geffect relearn` found."""

    model: str
    learning_rate: float
    relearning: Relearning


def run_preview(
    name: str,
    rows: Sequence[list[Row]],
    objectives: list[Objective],
    source: DataFlags,
    change: ChangeFlags,
    target: float,
    batch_size: int,
) -> Preview:
    """Preview all `objectives`, and split the first by layer and example too."""
    source = with_trained_template(name, source)
    checkpoint = open_for_change(name, source, change, copies=ANALYSIS_COPIES, trains=False)
    rows = [split_texts(side, checkpoint.meta_model, checkpoint.tokenizer) for side in rows]
    forget, retain = (subsample(side, change.max_rows, change.seed) for side in rows)
    for whole, drawn, path in zip(
        rows, (forget, retain), (source.forget, source.retain), strict=True
    ):
        if len(drawn) < len(whole):
            note(f"{path}: {len(drawn)} of its {len(whole)} rows are used. --max-rows sets that.")
    model, reference = load_for_change(checkpoint, change), None
    if change.reference:
        reference = load_for_inference(open_checkpoint(change.reference, source, checkpoint.dtype))
    encoder = Encoder(model, checkpoint.tokenizer, **source.asking)
    source = replace(source, **encoder.about(), dtype=checkpoint.dtype)
    distinct = list(dict.fromkeys([*objectives[1:], objectives[0]]))
    given = model, encoder, forget, retain, distinct, reference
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
            try:
                harms = analyzer.harms(losses[place], target)
            except UnreachableTargetError as error:  # The G-effects stand without a forecast.
                harms = []
                note(f"The kept rows are not ranked. {error}")
    questions = ([row.label for row in side] for side in (forget, retain))
    asked = next(questions), next(questions)
    return Preview(name, source, change, *asked, effects, focus, target, harms)


def run_evaluation(
    name: str,
    sets: Mapping[str, list[Row]],
    source: DataFlags,
    never_trained: str | None,
    never: Scores | None,
    original: str | None,
    keep: float,
    mean: Mean,
    max_new_tokens: int | None,
    batch_size: int,
    out: Path | None,
) -> tuple[Measurement, dict[str, list[Row]]]:
    """Evaluate a model, after any calibration. The rows come back with each text as its passages.

    `never_trained` is scored and freed first, unless its scores are given as `never`.
    """
    source = with_trained_template(name, source)
    checkpoint = open_checkpoint(name, source, source.dtype or ("float32" if original else None))
    checkpoint.check_memory(
        checkpoint.weight_bytes * (3 if original else 1),
        advice="Use a smaller model" if original else "",
    )

    def load_alike(other: str) -> Any:
        return load_for_inference(open_checkpoint(other, source, checkpoint.dtype))

    tokenizer, cache = checkpoint.tokenizer, Cache(out / "cache") if out else None
    sets = {k: split_texts(rows, checkpoint.meta_model, tokenizer) for k, rows in sets.items()}
    done, total = 0, sum(map(len, sets.values()))
    if never_trained:
        total += len(sets["forget"])
    calibration = None
    with tracker("Questions") as track:

        def advance(rows: int) -> None:
            nonlocal done
            track(done := done + rows, total)

        options = source.asking, max_new_tokens, batch_size, cache, advance
        if never_trained:
            other = Scorer(load_alike(never_trained), tokenizer, *options)
            never = other.score(sets["forget"], generate=False)
            del other
        model = load_for_inference(checkpoint)
        if original:
            start = load_alike(original)
            given = model, start, tokenizer, sets["retain"]
            calibration = calibrate(*given, keep=keep, **source.asking, batch_size=batch_size)
            mix_weights(model, start, calibration.share)
            del start, given
        scorer = Scorer(model, tokenizer, *options)
        scores, asking = scorer.score_sets(sets), scorer.encoder.about()

    if calibration and out:
        with replacing_files(out / "calibrated", last="config.json", stale=["[!.]*"]) as draft:
            for part in (model, tokenizer):
                part.save_pretrained(draft)
            checkpoint.save_processor(draft)
            save_template(draft, asking)
    found = Measurement(
        name,
        **asking,
        dtype=checkpoint.dtype,
        mean=mean,
        calibration=calibration,
        evaluation=Evaluation.of(scores, never, mean),
    )
    return found, sets


def run_relearning(
    name: str,
    rows: Sequence[list[Row]],
    source: DataFlags,
    original: str | None,
    lora: int | None,
    **options: Any,
) -> RelearningRun:
    """Fine-tune a model briefly, and discard the result. `options` are those of `relearn`."""
    source = with_trained_template(name, source)
    change = ChangeFlags(lora=lora, reference=original, seed=options["seed"])
    # A gradient, Adam's two moments, and the weights to go back to.
    checkpoint = open_for_change(name, source, change, copies=4, offloaded=1, trains=True)
    model, start = load_for_change(checkpoint, change), None
    if original:
        start = load_for_inference(open_checkpoint(original, source, checkpoint.dtype))
    with tracker("Steps") as track:
        given = model, checkpoint.tokenizer, rows[0], rows[1]
        found = relearn(*given, original=start, progress=track, **source.asking, **options)
    return RelearningRun(name, options["learning_rate"], found)
