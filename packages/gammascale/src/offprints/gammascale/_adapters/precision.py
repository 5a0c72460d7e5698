"""Choose a dtype for γ. The output's rounding error is divided by γ, and so grows at small γ."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError

# The limit for float32 is the authors', and that for float64 leaves as many significant digits.
# Half precision is never enough: its weights lose small updates at any γ.
_SMALLEST_GAMMA = {torch.float64: 1e-10, torch.float32: 1e-2}


def is_precise_enough(dtype: torch.dtype, gamma: float) -> bool:
    return gamma >= _SMALLEST_GAMMA.get(dtype, math.inf)


def dtype_for(gamma: float, dtype: torch.dtype) -> torch.dtype:
    """`dtype` if it is precise enough for γ, and otherwise float32 or float64."""
    for wider in (dtype, torch.float32, torch.float64):
        if is_precise_enough(wider, gamma):
            return wider
    raise InputError(
        f"`gamma` is {gamma:g}, at which even float64 loses the output to rounding. Give at least "
        f"{_SMALLEST_GAMMA[torch.float64]:g}, which is as lazy."
    )


def device_for(dtype: torch.dtype, device: torch.device) -> torch.device:
    """`device`, or the CPU for float64 on one of Apple's GPUs, which have none."""
    return torch.device("cpu") if dtype == torch.float64 and device.type == "mps" else device


def in_float64(values: Tensor) -> Tensor:
    """The values in float64, on their own device if it has that."""
    return values.to(device_for(torch.float64, values.device)).double()


def targets_on(targets: Tensor, device: torch.device) -> Tensor:
    """The targets on a device, in float32 if it cannot hold them as they are."""
    return (targets if device_for(targets.dtype, device) == device else targets.float()).to(device)


def least_precise_dtype(module: nn.Module) -> torch.dtype:
    """The least precise floating-point dtype among the weights."""
    dtypes = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def check_arithmetic(module: nn.Module, output: Tensor, gamma: float) -> None:
    """Refuse a pass that was computed in less precision than γ needs."""
    if gamma >= 1:
        return
    dtype, device = least_precise_dtype(module), output.device.type
    if not is_precise_enough(dtype, gamma):
        cause = f"weights in {dtype}. Convert the model to {dtype_for(gamma, dtype)}"
    elif dtype == torch.float32 and torch.is_autocast_enabled(device):
        cause = "autocast. Switch it off"
    elif dtype == torch.float32 and device == "cuda" and _uses_tf32(module):
        cause = "TF32. Switch it off for matrix products and cuDNN, or use float64"
    elif not is_precise_enough(output.dtype, gamma):
        cause = f"an output in {output.dtype}. Let the model return its weights' type"
    else:
        return
    raise InputError(f"At γ = {gamma:g}, rounding would swamp (f − f₀)/γ, because of {cause}.")


def _uses_tf32(module: nn.Module) -> bool:
    convolves = any(isinstance(part, nn.modules.conv._ConvNd) for part in module.modules())
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul]
    if convolves:
        backends.append(cudnn.conv)
    return any(backend.fp32_precision == "tf32" for backend in backends)
