"""Load the models that the commands name. Torch is imported only for a local one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared import lm
from offprints.shared.lm.options import LoadOptions
from offprints.shared.lm.reply_log import log_file_in

from .options import TargetOptions

if TYPE_CHECKING:
    from .._adapters.endpoint import Server
    from .._adapters.local_model import LocalModel

PACKAGE = "adaptive-redteam"


def load_local(name: str, loading: LoadOptions, **options: Any) -> "LocalModel":
    """A model, or a LoRA adapter on its base. `options` are for `LocalModel`."""
    from .._adapters.local_model import LocalModel

    lm.silence_logs()
    target = LocalModel(*lm.load_model(name, loading, package=PACKAGE), **options)
    target.name = name
    return target


def with_exact_dtype(names: Sequence[str], loading: LoadOptions) -> LoadOptions:
    """Default to a dtype that keeps these models' weights as they are stored.

    Rounding them to bfloat16 would hide the small moves of a fine-tune's embeddings.
    """
    lm.silence_logs()
    checkpoints = [lm.Checkpoint(name, loading, package=PACKAGE) for name in names]
    is_bfloat16 = all(str(found.config.dtype).endswith("bfloat16") for found in checkpoints)
    default: Any = checkpoints[0].dtype if is_bfloat16 else "float32"
    return replace(loading, dtype=loading.dtype or default)


def check_time(target: "LocalModel", queries: int, tokens: int, loading: LoadOptions) -> None:
    """Refuse so many queries of so many uncached tokens, if they would take most of a day."""
    advice = "Lower --budget"
    lm.check_time(target.model, passes=queries, tokens=tokens, loading=loading, advice=advice)


def connect(name: str, options: TargetOptions, loading: LoadOptions, out: Path | None) -> "Server":
    """A server, with the tokenizer that `--tokenizer` names."""
    from .._adapters.endpoint import Server

    tokenizer = None
    if loading.tokenizer:
        tokenizer = lm.load_tokenizer(
            loading.tokenizer, trust_remote_code=loading.trust_remote_code
        )
    given = {flag: value for flag, value in vars(options).items() if value is not None}
    url = given.pop("endpoint")
    return Server(url, name, tokenizer=tokenizer, log_file=log_file_in(out), **given)


def load_filter(name: str | None, loading: LoadOptions) -> "LocalModel | None":
    """The model of a perplexity filter, with its own tokenizer."""
    return None if name is None else load_local(name, replace(loading, tokenizer=None))
