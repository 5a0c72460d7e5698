"""The work of `geffect preview` and `geffect evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offprints.shared.io.cache import Cache
from offprints.shared.io.run_dir import replacing_files
from offprints.shared.progress import note, tracker

from .._adapters.saved_template import save_template
from .._math.objective import Objective
from .._math.tofu import Mean
from .._method.analyzer import check_rounding
from .._method.calibration import Calibration, calibrate, mix_weights
from .._method.effect import open_analyzer
from .._method.encoding import Encoder
from .._method.evaluation import Evaluation, Scorer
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

# The gradients of both risks, the objective's, and that of the batch which is being added to it.
ANALYSIS_COPIES = 4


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
    system: str | None
    chat_template_kwargs: dict[str, Any] | None
    dtype: str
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
    source = with_trained_template(name, source)
    checkpoint = open_for_change(name, source, change, copies=ANALYSIS_COPIES, trains=False)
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
    source = with_trained_template(name, source)
    checkpoint = open_checkpoint(name, source, source.dtype or ("float32" if original else None))
    checkpoint.check_memory(
        checkpoint.weight_bytes * (3 if original else 1),
        advice="Use a smaller model" if original else "",
    )

    def load_alike(other: str) -> Any:
        return load_for_inference(open_checkpoint(other, source, checkpoint.dtype))

    tokenizer, cache = checkpoint.tokenizer, Cache(out / "cache") if out else None
    done, total = 0, sum(map(len, sets.values()))
    if never_trained:
        total += len(sets["forget"])
    never = calibration = None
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
    return Measurement(
        name,
        **asking,
        dtype=checkpoint.dtype,
        mean=mean,
        calibration=calibration,
        evaluation=Evaluation.of(scores, never, mean),
    )
