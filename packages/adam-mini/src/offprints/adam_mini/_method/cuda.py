"""The Triton back end. Under `TRITON_INTERPRET=1` the same kernels run on CPU tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import triton
from torch import Tensor

from .._math.update import ParameterStep
from .cuda_kernels import move_weights, step_blocks

INTERPRETED = not isinstance(step_blocks, triton.JITFunction)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TILE = 1024
_LARGEST_BLOCK = 2**16  # A program steps one block, so a few large ones would leave the GPU idle.


def supports(job: ParameterStep) -> bool:
    """Whether `update_weights` supports this parameter's dtypes, device and memory layout."""
    return (
        (job.weight.is_cuda or INTERPRETED)
        and job.partition.stride is not None
        and job.is_dense()
        and all(tensor.dtype in _DTYPES for tensor in (job.weight, job.gradient, job.momentum))
    )


def can_fuse(job: ParameterStep) -> bool:
    """Whether `step` can update it in one launch: its blocks are small, equal and consecutive."""
    partition = job.partition
    return (
        supports(job)
        and partition.stride == 1
        and len(partition.pattern) == 1
        and 0 < partition.pattern[0].span * partition.width <= _LARGEST_BLOCK
    )


def step(jobs: Sequence[ParameterStep]) -> None:
    """Step each parameter with one kernel launch."""
    for job in jobs:
        blocks = job.partition.blocks
        size = job.weight.numel() // blocks
        tensors = (job.weight, job.gradient, job.momentum, job.variance)
        tile = min(_TILE, 1 << (size - 1).bit_length())
        with _on_device(job):
            step_blocks[(blocks,)](*tensors, *job.scalars, size, tile)
    torch.autograd.graph.increment_version([job.weight for job in jobs])


def update_weights(job: ParameterStep, factor: Tensor) -> None:
    """Update m, and then p by `factor` times m."""
    if not (count := job.weight.numel()):
        return
    # From the tensor, not the partition, as it may be one rank's shard.
    summed = job.partition.summed_axes
    stride = job.weight.shape[summed[-1] + 1 :].numel() if summed else 1
    tensors = (job.weight, job.gradient, job.momentum, factor.contiguous())
    sizes = (count, count // factor.numel() * stride, stride)
    with _on_device(job):
        move_weights[(-(-count // _TILE),)](*tensors, *job.scalars[:2], *sizes, _TILE)
    torch.autograd.graph.increment_version(job.weight)


def _on_device(job: ParameterStep) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(job.weight.device) if job.weight.is_cuda else nullcontext()
