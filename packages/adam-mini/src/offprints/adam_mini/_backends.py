"""Which code does each parameter's step: a kernel where one fits, and torch's operations if not."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal, get_args

import torch

from offprints.shared.errors import InputError, first_line, missing_extra

from ._shards import add_across_ranks, is_distributed, localise
from ._update import Job, advance_variance, move, neuron_sums

Backend = Literal["auto", "torch", "numba", "triton"]

# The type of device that each kernel serves, which also names its module and its extra.
_DEVICES = {"numba": "cpu", "triton": "cuda"}


def check_backend(backend: Backend) -> None:
    """Refuse a back end that does not exist, or is not installed."""
    if backend not in get_args(Backend):
        raise InputError(f"backend is {backend!r}. Use one of {', '.join(get_args(Backend))}.")
    extra = _DEVICES.get(backend)
    if extra and (advice := missing_extra(backend, package="adam-mini", extra=extra)):
        raise InputError(f"backend is {backend!r}, but {advice}")


def take_steps(jobs: Sequence[Job], backend: Backend) -> None:
    """Update the weights and state of each job."""
    kernels = _kernels(backend, jobs)
    fused, sharded = [], []
    for job in jobs:
        if is_distributed(job.weight):
            sharded.append(job)
        elif kernels and kernels.fuses(job):
            fused.append(job)
        else:
            factor = advance_variance(job, job.partition.pool(neuron_sums(job)))
            _move(job, factor, backend)
    if fused:
        kernels.step(fused)
    if sharded:
        _step_shards(sharded, backend)


def _step_shards(jobs: Sequence[Job], backend: Backend) -> None:
    local = [localise(job) for job in jobs]
    sums = [shard.block_sums(job.partition, neuron_sums(job)) for job, shard in local]
    add_across_ranks([shard for _, shard in local], sums)
    for (job, shard), total in zip(local, sums, strict=True):
        _move(job, shard.select(advance_variance(job, total)), backend)
    torch.autograd.graph.increment_version([job.weight for job in jobs])


def _move(job: Job, factor: torch.Tensor, backend: Backend) -> None:
    if backend == "triton" and _load("cuda").takes(job):
        _load("cuda").move(job, factor)
    else:
        move(job, factor)


def _kernels(backend: Backend, jobs: Sequence[Job]) -> Any:
    """The module whose kernels to try, or None."""
    if backend == "torch" or not jobs:
        return None
    if backend == "auto":
        return _numba_if_it_works() if any(job.weight.is_cpu for job in jobs) else None
    device = _DEVICES[backend]
    kernels = _load(device)
    found = {job.weight.device.type for job in jobs}
    if found != {device} and not (backend == "triton" and kernels.INTERPRETED):
        raise InputError(
            f"backend is {backend!r}, which needs {device} tensors, but there are parameters on "
            f'{min(found - {device})}. Move them, or use backend="auto".'
        )
    return kernels


@cache
def _load(device: str) -> Any:
    return import_module(f"._{device}", __package__)


@cache
def _numba_if_it_works() -> Any:
    try:
        return _load("cpu")
    except ImportError as error:  # Numba also refuses a NumPy that is newer than it knows.
        if error.name != "numba":
            warnings.warn(
                f"Adam-mini steps without its CPU kernel: {first_line(error)}", stacklevel=2
            )
        return None
