"""Load the model under audit, unless the work would take too long."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.lm.reply_log import log_file_in

from .._method.writer import Server
from .options import ModelFlags, ServerFlags


def load_audited(
    name: str,
    loading: ModelFlags,
    serving: ServerFlags,
    out: Path | None,
    *,
    tokens: int,
    dtype: str | None = None,
) -> tuple[Any, Any]:
    """A local model and its tokenizer, or a `Server` and None. `dtype` is the embeddings'."""
    given = {flag: value for flag, value in vars(serving).items() if value is not None}
    if url := given.pop("endpoint", None):
        if loading.dtype:
            raise InputError("--dtype is for a local model. Leave it out.")
        lm.silence_logs()
        return Server(url, name, **given, log_file=log_file_in(out)), None
    if given:
        raise InputError(f"The option {min(given)} is for a served model. Give its endpoint too.")
    if dtype == "served":
        raise InputError("These embeddings are of a served model. Add --model-endpoint.")
    return load_model(name, loading, tokens=tokens, dtype=dtype)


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
