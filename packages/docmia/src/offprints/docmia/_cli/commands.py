"""The work behind the commands."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from offprints.shared.lm import silence_logs
from offprints.shared.progress import stages

from .._adapters.documents import Document
from .._adapters.load import load_model, load_processor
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
    trust_remote_code: bool,
    ignore_size: bool,
    out: Path | None,
) -> Audit:
    """Load the models, and audit the documents with a progress bar."""
    silence_logs()
    trust = {"trust_remote_code": trust_remote_code}
    processor = load_processor(processor_name, one_tile=one_tile, **trust)
    model = load_model(model_name, **trust)
    reference = load_model(reference_name, **trust) if reference_name else None
    if not ignore_size:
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
