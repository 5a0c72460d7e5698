"""Options for loading a model. This module imports no torch, so `--help` can use it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How a model is loaded.

    Args:
        tokenizer: A name or folder, if the model's own has no tokenizer.
        dtype: Half precision takes half the memory, and blurs the small scores.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the work seems too large for this machine.
    """

    tokenizer: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    trust_remote_code: bool = False
    ignore_size: bool = False
