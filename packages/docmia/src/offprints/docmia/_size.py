"""A rough estimate of an audit's time, so that one which would take days is not begun."""

import time
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError

from ._black_box import BlackBox
from ._borrow import at_rest
from ._documents import Document
from ._measure import Prober
from ._reader import Reader
from ._settings import Settings

_MOST_HOURS = 3
_PASSES, _FORWARDS_IN_A_PASS = 5, 3


def check_size(
    model: Any,
    processor: Any,
    documents: Sequence[Document],
    settings: Settings,
    black_box: BlackBox | None,
    *,
    twice: bool,
) -> None:
    """Time one forward pass, and count those that are needed."""
    reader = Reader(model, processor, settings.prompt, settings.max_new_tokens)
    is_cached = Prober(reader, settings, None).is_cached
    example = reader.encode(documents[0])[0]
    with at_rest(model):
        for _ in range(1 if model.device.type == "cpu" else 2):  # An accelerator must warm up.
            start = time.perf_counter()
            reader.logits(example).sum().item()
            seconds = time.perf_counter() - start
    questions = sum(len(each.questions) for each in documents)
    if is_cached:
        forwards = 1.5 * (questions if reader.family == "pix2struct" else len(documents))
    else:
        forwards = questions * min(_PASSES, settings.max_steps) * _FORWARDS_IN_A_PASS
    if black_box and black_box.train == "all":
        forwards += questions * black_box.epochs * _FORWARDS_IN_A_PASS
    if (hours := seconds * forwards * (1 + twice) / 3600) > _MOST_HOURS:
        raise InputError(
            f"{questions:,} questions would take roughly {hours:,.0f} hours here, at {seconds:.1f} "
            "seconds a forward pass. Use --limit, or start anyway with --ignore-size."
        )
