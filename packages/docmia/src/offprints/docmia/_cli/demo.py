"""The demo: overfit SmolVLM on half of a few invoices, and audit it beside the untuned model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .._adapters.documents import Document
from .._adapters.load import load_processor, open_checkpoint
from .._adapters.local_model import DocQAModel
from .._method.audit import audit
from .._method.config import USUAL_SHADOWS, Settings
from .._method.fine_tune import Progress, fine_tuned
from .._method.invoices import invoices
from .._method.result import Audit
from .._method.shadows import shadow_log_odds

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COUNT, EPOCHS, LR = 16, 20, 2e-3


def run_demo(seed: int, cache: Path | None, on_progress: Progress) -> Audit:
    model, processor = open_checkpoint(MODEL).load(), load_processor(MODEL, one_tile=True)
    documents = invoices(COUNT, seed=seed)
    with TemporaryDirectory() as scratch:
        # Training changes only the last MLP, so both audits share each page's cached residuals.
        cache = cache or Path(scratch)
        options: dict[str, Any] = {"seed": seed, "cache": cache, "on_progress": on_progress}
        before = audit(model, processor, documents, **options)
        shadows = train_shadows(model, processor, documents, **options)
        with trained(model, processor, documents, epochs=EPOCHS, learning_rate=LR, **options):
            after = audit(model, processor, documents, **options)
    return with_shadows(with_reference(after, before), shadows)


def trained(
    model: Any, processor: Any, documents: Sequence[Document], *, cache: Path, **recipe: Any
) -> AbstractContextManager[None]:
    """Inside this block, the model's last feed-forward block has been trained on the members."""
    members = [document for document in documents if document.member]
    qa_model = DocQAModel(model, processor, None, 64)
    return fine_tuned(qa_model, members, train="last", batch_size=16, folder=cache, **recipe)


def train_shadows(
    model: Any,
    processor: Any,
    documents: Sequence[Document],
    *,
    seed: int,
    cache: Path,
    on_progress: Progress = lambda *_: None,
) -> list[tuple[float, ...]]:
    """The log-odds under the default shadow models, trained from the model as it is now."""
    base, settings = DocQAModel(model, processor, None, 64), Settings(seed=seed)
    return shadow_log_odds(base, documents, settings, USUAL_SHADOWS, cache, on_progress)


def with_shadows(result: Audit, shadows: Sequence[tuple[float, ...]]) -> Audit:
    """The audit, with what `train_shadows` gave."""
    pairs = zip(result.documents, shadows, strict=True)
    documents = tuple(replace(document, shadows=odds) for document, odds in pairs)
    return Audit(replace(result.settings, shadows=USUAL_SHADOWS), documents)


def with_reference(after: Audit, before: Audit) -> Audit:
    """What `audit(..., reference=...)` gives, with no second model in memory."""
    pairs = zip(after.documents, before.documents, strict=True)
    return replace(
        after, documents=tuple(replace(tuned, reference=untuned.probes) for tuned, untuned in pairs)
    )
