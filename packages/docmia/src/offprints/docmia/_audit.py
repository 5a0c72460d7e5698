"""The audit: check the pool, measure each document, and hand the measurements on."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from offprints.shared.errors import InputError

from ._black_box import BlackBox, distilled, with_predictions
from ._documents import Document, as_pool
from ._fine_tune import Progress
from ._measure import Prober
from ._probe import Probe
from ._reader import Reader
from ._result import Audit, Measured
from ._settings import Settings
from ._utility import anls


def audit(
    model: Any,
    processor: Any,
    documents: Iterable[Document],
    *,
    reference: Any = None,
    black_box: BlackBox | None = None,
    cache: str | PathLike[str] | None = None,
    on_progress: Progress | None = None,
    **settings: Any,
) -> Audit:
    """Score how much each document looks like one that the model was trained on.

    All documents are checked before any is measured. The models are left as they were found.

    Args:
        model: A Hugging Face image-to-text model. With `black_box`, the pretrained proxy.
        processor: Its processor, set as it was in training.
        documents: A pool that holds both members and non-members. Labels are optional.
        reference: The checkpoint from before fine-tuning, as a control and to calibrate by.
        black_box: Audit a model of which only the answers are known.
        cache: A folder for finished work. The same call resumes from it.
        on_progress: Called with the stage, the work done and the total.
        **settings: Any of `Settings`, such as `variant`, `learning_rate` and `tolerance`.
    """
    chosen, pool = Settings(**settings), as_pool(documents)
    folder, report = None if cache is None else Path(cache), on_progress or (lambda *_: None)
    if black_box and reference is not None:
        raise InputError("A proxy does not descend from `reference`. Give that or `black_box`.")

    def prober(each: Any) -> Prober:
        return Prober(Reader(each, processor, chosen.prompt, chosen.max_new_tokens), chosen, folder)

    def measure(by: Prober, stage: str) -> list[tuple[Probe, ...]]:
        probes = []
        for document in pool:
            report(stage, len(probes), len(pool))
            probes.append(by(document))
        return probes

    target, control = prober(model), None if reference is None else prober(reference)
    if control and control.reader.model is target.reader.model:
        raise InputError("`reference` is the model itself; PEFT changes its base. Load it afresh.")
    for each in filter(None, (target, control)):
        _check(each.reader, pool, report)
    training = nullcontext()
    if black_box:
        pool = [with_predictions(each, black_box) for each in pool]
        if not any((own.prediction or "").strip() for each in pool for own in each.questions):
            raise InputError("Every prediction is empty. Give the black box's answers.")
        training = distilled(
            target.reader, pool, black_box, seed=chosen.seed, folder=folder, on_progress=report
        )
    with training:
        probes = measure(prober(model) if black_box else target, "Tracing")
    before = measure(control, "Tracing the reference") if control else [()] * len(pool)

    measured = (
        Measured(each.name, each.member, now, then, _utilities(each) if black_box else ())
        for each, now, then in zip(pool, probes, before, strict=True)
    )
    result = Audit(replace(chosen, layer=target.layer), tuple(measured))
    _warn_of_idle_traces(result)
    return result


def _check(reader: Reader, pool: Sequence[Document], report: Progress) -> None:
    known = reader.model.config.get_text_config(decoder=True).vocab_size
    for done, document in enumerate(pool):
        report("Checking", done, len(pool))
        if any(max(own.prompt + own.target) >= known for own in reader.encode(document)):
            raise InputError(
                f"{document.name}: {reader.model.name_or_path or 'a model'} lacks a token of this "
                "processor. Resize its embeddings as in training, or leave the reference out."
            )
    if torch.finfo(reader.model.dtype).bits < 32:
        warnings.warn(
            f"The model is in {reader.model.dtype}, whose rounding can stop a trace. Use float32.",
            stacklevel=3,
        )


def _utilities(document: Document) -> tuple[float, ...]:
    return tuple(anls(each.prediction or "", each.answers) for each in document.questions)


def _warn_of_idle_traces(result: Audit) -> None:
    steps = {probe.trace.steps for each in result.documents for probe in each.probes}
    if len(steps) == 1:
        warnings.warn(
            f"Every trace took {steps.pop()} steps, so their lengths say nothing. Try another "
            "`tolerance`, `learning_rate` or `max_steps`.",
            stacklevel=3,
        )
