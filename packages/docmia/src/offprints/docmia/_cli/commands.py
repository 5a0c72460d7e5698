"""The work behind the commands."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from offprints.shared.lm import silence_logs
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import stages

from .._adapters.documents import Document
from .._adapters.load import load_processor, open_checkpoint
from .._method.audit import audit
from .._method.black_box import BlackBox
from .._method.config import Settings
from .._method.result import Audit
from .time_limit import check_size


def run_audit(
    model_name: str,
    documents: Sequence[Document],
    settings: Settings,
    *,
    processor_name: str,
    reference_name: str | None,
    black_box: BlackBox | None,
    one_tile: bool,
    loading: LoadOptions,
    out: Path | None,
) -> Audit:
    """Load the models, and audit the documents with a progress bar."""
    silence_logs()
    checkpoint = open_checkpoint(model_name, loading)
    # Training a whole proxy adds a copy of its weights, their gradients and Adam's two moments.
    copies = 5 if black_box and black_box.train == "all" else 2 if reference_name else 1
    if settings.shadow_train == "all":
        copies = 6  # The same for a shadow model, beside the audited one.
    advice = "Use a smaller model or --device auto"
    checkpoint.check_memory(copies * checkpoint.weight_bytes, advice=advice)
    trust = loading.trust_remote_code
    processor = load_processor(processor_name, one_tile=one_tile, trust_remote_code=trust)
    model = checkpoint.load()
    reference = open_checkpoint(reference_name, loading).load() if reference_name else None
    if not loading.ignore_size:
        check_size(
            model, processor, documents, settings, black_box, has_reference=bool(reference_name)
        )
    try:
        with stages() as on_progress:
            return audit(
                model,
                processor,
                documents,
                reference=reference,
                black_box=black_box,
                cache=out and out / "cache",
                on_progress=on_progress,
                **asdict(settings),
            )
    except KeyboardInterrupt:
        advice = "The same command goes on." if out else "With --out, finished work is kept."
        raise KeyboardInterrupt(advice) from None
