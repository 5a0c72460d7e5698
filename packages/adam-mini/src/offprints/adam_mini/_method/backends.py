"""Choose what updates a batch: a fused kernel if one fits, or else torch.

Each back end is a module with the functions `measure` and `apply` of `_math/update.py`. Those with
kernels also have `step`, which does all in one pass, `takes_one_pass`, `supports` and
`ON_GPU`.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from offprints.shared.errors import InputError, first_line, missing_extra
from offprints.shared.validate import check_choice

from .._math import update
from .._math.update import Batch, variance_dtype
from .self_test import passes_self_test

Backend = Literal["auto", "torch", "numba", "triton"]

# The type of device that each kernel serves, which also names its module and its extra.
_DEVICES = {"numba": "cpu", "triton": "cuda"}
_PLAIN_TENSOR_TYPES = {Tensor, torch.nn.Parameter}  # A subclass may keep its data in any way.


def check_backend(backend: Backend) -> None:
    """Refuse a back end that does not exist, or is not installed."""
    check_choice("backend", backend, Backend)
    extra = _DEVICES.get(backend)
    if extra and (advice := missing_extra(backend, package="adam-mini", extra=extra)):
        raise InputError(f"`backend` is {backend!r}, but {advice}")


def check_devices(batches: Sequence[Batch], backend: Backend) -> None:
    """Refuse a kernel that was asked for by name, if a parameter is on another kind of device."""
    if not (device := _DEVICES.get(backend)):
        return
    others = {batch.weights[0].device.type for batch in batches} - {device}
    if others and not (backend == "triton" and _import_kernels(device).INTERPRETED):
        raise InputError(
            f"`backend` is {backend!r}, which needs {device} tensors, but there are parameters on "
            f'{min(others)}. Move them, or use backend="auto".'
        )


def select_kernels(batch: Batch, backend: Backend) -> ModuleType:
    """The back end for this batch."""
    if backend == "torch" or batch.partition.stride is None or not _is_dense(batch):
        return update
    device = batch.weights[0].device.type
    kernels = _kernels_if_any(device) if backend == "auto" else _import_kernels(_DEVICES[backend])
    if kernels is None or not kernels.supports(batch):
        return update
    is_trusted = backend != "auto" or not kernels.ON_GPU
    return kernels if is_trusted or passes_self_test(kernels, batch) else update


def _is_dense(batch: Batch) -> bool:
    """Whether a kernel may treat each list of tensors as row-major memory of one dtype."""
    weight, per_neuron = batch.weights[0], [*batch.variances, *batch.scales]
    tensors = [*batch.weights, *batch.gradients, *batch.momenta, *per_neuron]
    return (
        set(map(type, tensors)) <= _PLAIN_TENSOR_TYPES
        # Autograd may give zeros that have no memory, or memory whose sign is still to be flipped.
        and all(map(all, batch.addresses))
        and not any(map(Tensor.is_neg, batch.gradients))
        and all(map(Tensor.is_contiguous, tensors))
        and set(map(Tensor.get_device, tensors)) == {weight.get_device()}
        and len({g.dtype for g in batch.gradients}) == len({m.dtype for m in batch.momenta}) == 1
        and {tensor.dtype for tensor in per_neuron} <= {variance_dtype(weight.dtype)}
        and (batch.momenta[0].dtype == torch.int8) == bool(batch.scales)
        and weight.numel() > 0
    )


@cache
def _import_kernels(device: str) -> ModuleType:
    """Import `cpu.py` or `cuda.py`. They need numba or Triton, which are optional."""
    return import_module(f".{device}", __package__)


@cache
def _kernels_if_any(device: str) -> ModuleType | None:
    if device not in _DEVICES.values():
        return None
    try:
        return _import_kernels(device)
    except ImportError as error:  # Numba also refuses a NumPy that is newer than it knows.
        if error.name not in _DEVICES:
            warnings.warn(f"Adam-mini steps without its kernel: {first_line(error)}", stacklevel=2)
        return None
