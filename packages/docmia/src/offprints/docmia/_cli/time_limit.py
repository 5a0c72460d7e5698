"""A rough estimate of an audit's time, so that one which would take days is not begun."""

import time
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode, frozen

from .._adapters.documents import Document
from .._method.audit import as_qa_model
from .._method.black_box import BlackBox
from .._method.config import USUAL_SHADOWS, Settings
from .._method.prober import Prober

_MOST_HOURS = 3
_PASSES, _FORWARDS_IN_A_PASS = 5, 3


def check_size(
    model: Any,
    processor: Any,
    documents: Sequence[Document],
    settings: Settings,
    black_box: BlackBox | None,
    *,
    has_reference: bool,
) -> None:
    """Refuse an audit that would take too long, judging by the time of one forward pass."""
    qa_model = as_qa_model(model, processor, settings)
    examples = qa_model.encode(documents[0])
    is_cached = Prober(qa_model, settings, None).is_cached(examples)
    with frozen(model), eval_mode(model):
        for _ in range(1 if model.device.type == "cpu" else 2):  # An accelerator must warm up.
            start = time.perf_counter()
            qa_model.logits(examples[0]).sum().item()
            seconds = time.perf_counter() - start
    questions = sum(len(document.questions) for document in documents)
    if is_cached:
        forwards = 1.5 * (questions if qa_model.family == "pix2struct" else len(documents))
    else:
        forwards = questions * min(_PASSES, settings.max_steps) * _FORWARDS_IN_A_PASS
    if black_box and black_box.train == "all":
        forwards += questions * black_box.epochs * _FORWARDS_IN_A_PASS
    if has_reference:
        forwards *= 2
    if settings.shadow_train == "all":
        each = 1 + settings.shadow_epochs / 2 * _FORWARDS_IN_A_PASS
        forwards += (settings.shadows or USUAL_SHADOWS) * questions * each
    if (hours := seconds * forwards / 3600) > _MOST_HOURS:
        raise InputError(
            f"{questions:,} questions would take roughly {hours:,.0f} hours here, at {seconds:.1f} "
            "seconds a forward pass. Use --limit, or start anyway with --ignore-size."
        )
