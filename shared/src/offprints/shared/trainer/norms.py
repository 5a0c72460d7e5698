"""Run a model's RMS norms as torch's fused kernel: three launches a step in place of twenty."""

import copy
import inspect
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..lm.prefix_tree import MISFITS

FUSED_DEVICES = ("cuda",)  # Elsewhere `rms_norm` is made of the same steps as the model's own.


class FusedNorms:
    """The norms of some models that compute just what `rms_norm` does, as a trial shows."""

    def __init__(self, *models: nn.Module) -> None:
        found = ((part, _fused_forward(part)) for model in models for part in model.modules())
        self._forwards = {norm: forward for norm, forward in found if forward}

    @contextmanager
    def in_use(self) -> Generator[None]:
        """Keep any backward pass that recomputes layers inside."""
        try:
            for norm, forward in self._forwards.items():
                vars(norm)["forward"] = forward
            yield
        finally:
            for norm in self._forwards:
                vars(norm).pop("forward", None)


def _fused_forward(norm: Any) -> Callable[[Tensor], Tensor] | None:
    weight = norm._parameters.get("weight")
    epsilon: Any = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if (
        not type(norm).__name__.endswith("RMSNorm")
        or weight is None
        or weight.device.type not in FUSED_DEVICES
        or not (weight.ndim == 1 and len(weight))  # ZeRO-3 has emptied it.
        or "forward" in vars(norm)  # Liger or a `device_map` was here first.
        or len(inspect.signature(norm.forward).parameters) != 1
    ):
        return None
    generator, twin = torch.Generator().manual_seed(0), copy.copy(norm)
    scales, *rows = torch.randn(3, len(weight), generator=generator, device="cpu").float()
    twin._parameters = {**norm._parameters, "weight": scales}
    states = torch.stack([rows[0], 1e-3 * rows[1]])[None]  # The second shows the epsilon.
    for offset in (0, 1):  # Gemma stores its scales less one.
        try:
            if torch.allclose(
                _normalise(twin, epsilon, offset, states), twin.forward(states), 1e-4
            ):
                return partial(_normalise, norm, epsilon, offset)
        except MISFITS:
            break
    return None


def _normalise(norm: Any, epsilon: float, offset: int, states: Tensor) -> Tensor:
    scales = norm.weight
    if scales.dtype != states.dtype or (offset and scales.dtype.itemsize < 4):
        return type(norm).forward(norm, states)  # Where it rounds is the model's own matter.
    # Autocast would widen half precision.
    return F.rms_norm(states, scales.shape, scales + 1 if offset else scales, epsilon).to(states)
