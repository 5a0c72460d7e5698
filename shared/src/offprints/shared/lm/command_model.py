"""Load a command's model, unless the work is too large for this machine."""

from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import InputError
from .load import (
    base_model_name,
    best_device,
    load_causal_lm,
    load_errors,
    load_tokenizer,
    meta_causal_lm,
    silence_logs,
)
from .options import LoadOptions

_MOST_HOURS = 6
_OPERATIONS_A_SECOND = {"cpu": 5e10, "other": 3e13}  # Roughly: for each thread, and for a GPU.


def load_model(name: str, loading: LoadOptions, *, package: str) -> tuple[Any, Any]:
    """The model on the best device, and its tokenizer. A folder may hold a LoRA adapter."""
    silence_logs()
    base, trust = (
        base_model_name(name, package=package),
        {"trust_remote_code": loading.trust_remote_code},
    )
    if not loading.ignore_size:
        _check_memory(meta_causal_lm(base, **trust), loading)
    has_own = base == name or (Path(name) / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(loading.tokenizer or (name if has_own else base), **trust)
    model = load_causal_lm(base, dtype=loading.dtype, **trust)
    if base != name:
        model = _with_adapter(model, name, len(tokenizer))
    return model.to(best_device()), tokenizer


def check_time(
    model: Any, *, passes: float, tokens: int, loading: LoadOptions, advice: str
) -> None:
    """Refuse so many whole passes over so many tokens, if they would take most of a day."""
    on_cpu = model.device.type == "cpu"
    speed = _OPERATIONS_A_SECOND["cpu" if on_cpu else "other"]
    speed *= torch.get_num_threads() if on_cpu else 1
    hours = 2 * model.num_parameters(exclude_embeddings=True) * passes * tokens / speed / 3600
    if hours > _MOST_HOURS and not loading.ignore_size:
        raise InputError(
            f"This would take about {hours:,.0f} hours here. {advice}, or add --ignore-size."
        )


def _with_adapter(model: Any, name: str, tokens: int) -> Any:
    from peft import PeftModel

    if tokens > model.get_input_embeddings().num_embeddings:  # Tokens were added for the adapter.
        torch.manual_seed(0)  # For any new rows that the adapter does not bring.
        model.resize_token_embeddings(tokens, mean_resizing=False)
    try:
        with load_errors(name):
            return PeftModel.from_pretrained(model, name)
    except RuntimeError as error:
        raise InputError(
            f"{name} does not fit its base ({str(error).splitlines()[-1].strip():.150}). If the "
            "embeddings were resized, give that tokenizer with --tokenizer, or merge the adapter."
        ) from error


def _check_memory(meta_model: Any, loading: LoadOptions) -> None:
    needed = meta_model.num_parameters() * getattr(torch, loading.dtype).itemsize
    on_cuda = best_device().type == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_cuda else psutil.virtual_memory().available
    if needed > free:
        halve = "Add --dtype bfloat16, or" if loading.dtype == "float32" else "Add"
        raise InputError(
            f"The weights take {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free. "
            f"{halve} --ignore-size to try anyway."
        )
