"""How small a γ each precision can carry. The output's rounding error is divided by γ."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError

# Float32's floor is the authors'. Float64's leaves as many digits. Half precision has none to
# spare, and its weights lose small updates at any γ.
_SMALLEST_GAMMA = {torch.float64: 1e-10, torch.float32: 1e-2}


def carries(dtype: torch.dtype, gamma: float) -> bool:
    return gamma >= _SMALLEST_GAMMA.get(dtype, math.inf)


def dtype_for(gamma: float, dtype: torch.dtype) -> torch.dtype:
    """`dtype` if it will do, and otherwise the narrowest one that will."""
    for wider in (dtype, torch.float32, torch.float64):
        if carries(wider, gamma):
            return wider
    raise InputError(
        f"`gamma` is {gamma:g}, at which even float64 loses the output to rounding. Give at least "
        f"{_SMALLEST_GAMMA[torch.float64]:g}, which is as lazy."
    )


def narrowest(module: nn.Module) -> torch.dtype:
    """The least precise type among the weights."""
    dtypes = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def check_arithmetic(module: nn.Module, output: Tensor, gamma: float) -> None:
    """Refuse a pass that was computed in less precision than γ needs."""
    if gamma >= 1:
        return
    dtype, device = narrowest(module), output.device.type
    if not carries(dtype, gamma):
        cause = f"weights in {dtype}. Convert the model to {dtype_for(gamma, dtype)}"
    elif dtype == torch.float32 and torch.is_autocast_enabled(device):
        cause = "autocast. Switch it off"
    elif dtype == torch.float32 and device == "cuda" and _uses_tf32(module):
        cause = "TF32. Switch it off for matrix products and cuDNN, or use float64"
    elif not carries(output.dtype, gamma):
        cause = f"an output in {output.dtype}. Let the model return its weights' type"
    else:
        return
    raise InputError(f"At γ = {gamma:g}, rounding would swamp (f − f₀)/γ, because of {cause}.")


def _uses_tf32(module: nn.Module) -> bool:
    convolves = any(isinstance(part, nn.modules.conv._ConvNd) for part in module.modules())
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul] + [cudnn.conv] * convolves
    return any(backend.fp32_precision == "tf32" for backend in backends)
