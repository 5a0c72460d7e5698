"""The demo: overfit SmolVLM on half of a few invoices, and audit it beside the untuned model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ._audit import audit
from ._documents import Document
from ._fine_tune import Progress, fine_tuned
from ._invoices import invoices
from ._load import load_model, load_processor
from ._reader import Reader
from ._result import Audit

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COUNT, EPOCHS, LR = 16, 20, 2e-3


def run_demo(seed: int, cache: Path | None, on_progress: Progress) -> Audit:
    model, processor = load_model(MODEL), load_processor(MODEL, one_tile=True)
    documents = invoices(COUNT, seed=seed)
    with TemporaryDirectory() as scratch:
        cache = cache or Path(scratch)  # Both models have one trunk, which reads each page once.
        options: dict[str, Any] = {"seed": seed, "cache": cache, "on_progress": on_progress}
        before = audit(model, processor, documents, **options)
        with trained(model, processor, documents, epochs=EPOCHS, learning_rate=LR, **options):
            return beside(audit(model, processor, documents, **options), before)


def trained(
    model: Any, processor: Any, documents: Sequence[Document], *, cache: Path, **recipe: Any
) -> AbstractContextManager[None]:
    """Inside this block, the model's last feed-forward block has been trained on the members."""
    members = [each for each in documents if each.member]
    reader = Reader(model, processor, None, 64)
    return fine_tuned(reader, members, train="last", batch_size=16, folder=cache, **recipe)


def beside(after: Audit, before: Audit) -> Audit:
    """What `audit(..., reference=...)` gives, with no second model in memory."""
    pairs = zip(after.documents, before.documents, strict=True)
    return replace(after, documents=tuple(replace(x, reference=y.probes) for x, y in pairs))
