"""Choose how each parameter is updated: by a fused kernel if one fits, or else by torch."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal

import torch

from offprints.shared.errors import InputError, first_line, missing_extra
from offprints.shared.validate import check_choice

from .._math.update import ParameterStep, neuron_sums, update_variance, update_weights
from .shards import all_reduce_sums, is_distributed, to_local_step

Backend = Literal["auto", "torch", "numba", "triton"]

# The type of device that each kernel serves, which also names its module and its extra.
_DEVICES = {"numba": "cpu", "triton": "cuda"}


def check_backend(backend: Backend) -> None:
    """Refuse a back end that does not exist, or is not installed."""
    check_choice("backend", backend, Backend)
    extra = _DEVICES.get(backend)
    if extra and (advice := missing_extra(backend, package="adam-mini", extra=extra)):
        raise InputError(f"`backend` is {backend!r}, but {advice}")


def take_steps(jobs: Sequence[ParameterStep], backend: Backend) -> None:
    """Update each parameter's weights and moments in place."""
    kernels = _select_kernels(backend, jobs)
    fused, sharded = [], []
    for job in jobs:
        if is_distributed(job.weight):
            sharded.append(job)
        elif kernels and kernels.can_fuse(job):
            fused.append(job)
        else:
            factor = update_variance(job, job.partition.pool(neuron_sums(job)))
            _update_weights(job, factor, backend)
    if fused:
        kernels.step(fused)
    if sharded:
        _step_shards(sharded, backend)


def _step_shards(jobs: Sequence[ParameterStep], backend: Backend) -> None:
    """Step DTensor parameters, whose blocks may be spread over several ranks."""
    local = [to_local_step(job) for job in jobs]
    sums = [shard.block_sums(job.partition, neuron_sums(job)) for job, shard in local]
    all_reduce_sums([shard for _, shard in local], sums)
    for (job, shard), total in zip(local, sums, strict=True):
        _update_weights(job, shard.select(update_variance(job, total)), backend)
    torch.autograd.graph.increment_version([job.weight for job in jobs])


def _update_weights(job: ParameterStep, factor: torch.Tensor, backend: Backend) -> None:
    if backend == "triton" and _import_backend("cuda").supports(job):
        _import_backend("cuda").update_weights(job, factor)
    else:
        update_weights(job, factor)


def _select_kernels(backend: Backend, jobs: Sequence[ParameterStep]) -> Any:
    """The module whose kernels to try, or None."""
    if backend == "torch" or not jobs:
        return None
    if backend == "auto":
        return _numba_if_it_works() if any(job.weight.is_cpu for job in jobs) else None
    device = _DEVICES[backend]
    kernels = _import_backend(device)
    found = {job.weight.device.type for job in jobs}
    if found != {device} and not (backend == "triton" and kernels.INTERPRETED):
        raise InputError(
            f"`backend` is {backend!r}, which needs {device} tensors, but there are parameters on "
            f'{min(found - {device})}. Move them, or use backend="auto".'
        )
    return kernels


@cache
def _import_backend(device: str) -> Any:
    """Import `cpu.py` or `cuda.py`. They need numba or Triton, which are optional."""
    return import_module(f".{device}", __package__)


@cache
def _numba_if_it_works() -> Any:
    try:
        return _import_backend("cpu")
    except ImportError as error:  # Numba also refuses a NumPy that is newer than it knows.
        if error.name != "numba":
            warnings.warn(
                f"Adam-mini steps without its CPU kernel: {first_line(error)}", stacklevel=2
            )
        return None
