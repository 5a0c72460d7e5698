"""Refuse work on a language model that would take most of a day."""

from typing import Any

import torch

from ..devices import choose_device
from ..errors import InputError
from .options import LoadOptions

_MOST_HOURS = 6
_OPERATIONS_A_SECOND = {"cpu": 5e10, "other": 3e13}  # Roughly: for each thread, and for a GPU.


def check_time(
    model: Any, *, passes: float, tokens: int, loading: LoadOptions, advice: str
) -> None:
    """Refuse so many whole passes over so many tokens. The model may be on the meta device."""
    is_meta = model.device.type == "meta"
    on_cpu = (choose_device(loading.device) if is_meta else model.device).type == "cpu"
    speed = _OPERATIONS_A_SECOND["cpu" if on_cpu else "other"]
    speed *= torch.get_num_threads() if on_cpu else 1
    hours = 2 * model.num_parameters(exclude_embeddings=True) * passes * tokens / speed / 3600
    if hours > _MOST_HOURS and not loading.ignore_size:
        raise InputError(
            f"This would take about {hours:,.0f} hours here. {advice}, or add --ignore-size."
        )
