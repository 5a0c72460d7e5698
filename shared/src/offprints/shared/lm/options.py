"""Options for loading a model. This module imports no torch, so `--help` can use it."""

from dataclasses import dataclass
from typing import Literal

MOST_WORKERS = 1024
Dtype = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How a model is loaded.

    Args:
        tokenizer: A name or folder, if the model's own has no tokenizer.
        device: Such as cpu or cuda:1, or auto to spread the model over all cards. By default the
            accelerator, if there is one.
        dtype: By default bfloat16 on a GPU, and float32 on a CPU.
        trust_remote_code: Run the Python code that comes with the model.
        ignore_size: Start even if the work seems too large for this machine.
    """

    tokenizer: str | None = None
    device: str | None = None
    dtype: Dtype | None = None
    trust_remote_code: bool = False
    ignore_size: bool = False
