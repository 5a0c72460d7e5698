"""The audit: check the pool of documents, and then trace each one on the model."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from offprints.shared.errors import InputError

from .._adapters.documents import Document, as_pool
from .._adapters.hooks import in_float32
from .._adapters.local_model import DocQAModel
from .._math.anls import anls
from .black_box import BlackBox, distilled, with_predictions
from .config import Settings
from .fine_tune import Progress
from .probe import Probe
from .prober import Prober
from .result import Audit, Measured
from .shadows import shadow_count, shadow_log_odds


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

    All documents are checked before any is measured. The models are left as they were found. One
    in half precision is traced in float32.

    Args:
        model: A Hugging Face image-to-text model. With `black_box`, the pretrained proxy.
        processor: Its processor, set as it was in training.
        documents: A pool that holds both members and non-members. Labels are optional.
        reference: The checkpoint from before fine-tuning, as a control and to calibrate by.
            Shadow models are trained from it: see `shadows` in `Settings`.
        black_box: Audit a model of which only the answers are known.
        cache: A folder for finished work. The same call resumes from it.
        on_progress: Called with the stage, the work done and the total.
        **settings: Any of `Settings`, such as `variant`, `learning_rate` and `tolerance`.
    """
    config, pool = Settings(**settings), as_pool(documents)
    folder, report = None if cache is None else Path(cache), on_progress or (lambda *_: None)
    if black_box and reference is not None:
        raise InputError("A proxy does not descend from `reference`. Give that or `black_box`.")

    with ExitStack() as stack:
        models = [
            as_qa_model(checkpoint, processor, config)
            for checkpoint in ([model] if reference is None else [model, reference])
        ]
        for qa_model in models:
            stack.enter_context(in_float32(qa_model.model))
        shadows = shadow_count(models[0], models[1] if models[1:] else None, pool, config)
        if shadows and folder is None:  # Or each of them would read every page again.
            folder = Path(stack.enter_context(TemporaryDirectory()))
        return _measure_pool(models, pool, config, shadows, black_box, folder, report)


def as_qa_model(model: Any, processor: Any, config: Settings) -> DocQAModel:
    """The model, asked as the settings say."""
    chat: dict[str, Any] = {
        "system": config.system,
        "chat_template_kwargs": config.chat_template_kwargs,
    }
    return DocQAModel(model, processor, config.prompt, config.max_new_tokens, **chat)


def _measure_pool(
    models: Sequence[DocQAModel],
    pool: list[Document],
    config: Settings,
    shadows: int,
    black_box: BlackBox | None,
    folder: Path | None,
    report: Progress,
) -> Audit:
    """Measure each document on the first of `models`, and on a second as the reference."""

    def prober(qa_model: DocQAModel) -> Prober:
        return Prober(qa_model, config, folder)

    def measure(model_prober: Prober, stage: str) -> list[tuple[Probe, ...]]:
        probes = []
        for document in pool:
            report(stage, len(probes), len(pool))
            probes.append(model_prober(document))
        return probes

    target, control = prober(models[0]), prober(models[1]) if models[1:] else None
    if control and control.qa_model.model is target.qa_model.model:
        raise InputError("`reference` is the model itself; PEFT changes its base. Load it afresh.")
    for model_prober in filter(None, (target, control)):
        _check(model_prober.qa_model, pool, report)
    training = nullcontext()
    if black_box:
        pool = [with_predictions(document, black_box) for document in pool]
        questions = [question for document in pool for question in document.questions]
        if not any((question.prediction or "").strip() for question in questions):
            raise InputError("Every prediction is empty. Give the black box's answers.")
        training = distilled(
            target.qa_model, pool, black_box, seed=config.seed, folder=folder, on_progress=report
        )
    with training:
        probes = measure(prober(models[0]) if black_box else target, "Tracing")
    before = measure(control, "Tracing the reference") if control else [()] * len(pool)
    odds = [()] * len(pool)
    if shadows:
        odds = shadow_log_odds(models[1], pool, config, shadows, folder, report)

    measured = (
        Measured(
            document.name,
            document.member,
            after,
            untuned,
            _utilities(document) if black_box else (),
            shadow_odds,
        )
        for document, after, untuned, shadow_odds in zip(pool, probes, before, odds, strict=True)
    )
    if template := models[0].template:  # So that the result holds the template's date.
        config = replace(config, chat_template_kwargs=template.about()["chat_template_kwargs"])
    return Audit(replace(config, layer=target.layer, shadows=shadows), tuple(measured))


def _check(qa_model: DocQAModel, pool: Sequence[Document], report: Progress) -> None:
    vocab_size = qa_model.model.config.get_text_config(decoder=True).vocab_size
    for done, document in enumerate(pool):
        report("Checking", done, len(pool))
        examples = qa_model.encode(document)
        if any(max(example.prompt + example.target) >= vocab_size for example in examples):
            raise InputError(
                f"{document.name}: {qa_model.model.name_or_path or 'a model'} lacks a token of "
                "this processor. Resize its embeddings as in training, or leave the reference out."
            )


def _utilities(document: Document) -> tuple[float, ...]:
    return tuple(
        anls(question.prediction or "", question.answers) for question in document.questions
    )
