"""Load the model under audit, unless the work would take too long."""

from dataclasses import replace
from typing import Any

from offprints.shared import lm

from .options import ModelFlags


def load_model(
    name: str, loading: ModelFlags, *, tokens: int, dtype: Any = None
) -> tuple[Any, Any]:
    """A model and its tokenizer. About `tokens` will pass through it. A flag wins over `dtype`."""
    lm.silence_logs()
    options = replace(loading.options(), dtype=loading.dtype or dtype)
    checkpoint = lm.Checkpoint(name, options, package="ted-thesaurus")
    checkpoint.check_memory()
    advice = "Use fewer phrases, or a lower --limit or --max-new-tokens"
    lm.check_time(checkpoint.meta_model, passes=1, tokens=tokens, loading=options, advice=advice)
    tokenizer = checkpoint.tokenizer
    return checkpoint.load(), tokenizer
