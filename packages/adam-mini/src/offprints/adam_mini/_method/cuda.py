"""The Triton back end. Under `TRITON_INTERPRET=1` the same kernel runs on CPU tensors."""

from array import array
from contextlib import nullcontext
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._math.partition import Partition
from .._math.update import Batch
from .cuda_kernels import step_neurons

INTERPRETED = not isinstance(step_neurons, triton.JITFunction)
ON_GPU = True

_DTYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.int8: tl.int8,
}
_WIDEST = 2**18  # A program steps whole neurons, so a few wider ones would leave the GPU idle.


def supports(batch: Batch) -> bool:
    """Whether the kernel takes these dtypes and neurons."""
    tensors = (batch.weights[0], batch.gradients[0], batch.momenta[0])
    return all(tensor.dtype in _DTYPES for tensor in tensors) and batch.partition.width <= _WIDEST


def takes_one_pass(partition: Partition) -> bool:
    """Whether `step` takes these blocks. A whole head is too much for one program."""
    return partition.is_by_neuron


def step(*batches: Batch) -> None:
    """The whole step."""
    for batch in batches:
        _launch(batch, batch.variances[0], measures=True, applies=True)


def measure(batch: Batch) -> Tensor:
    """As in `_math/update.py`."""
    _launch(batch, statistics := batch.new_statistics(), measures=True, applies=False)
    return statistics


def apply(batch: Batch, statistics: Tensor) -> None:
    """As in `_math/update.py`."""
    _launch(batch, statistics, measures=False, applies=True)


def _launch(batch: Batch, statistics: Tensor, *, measures: bool, applies: bool) -> None:
    partition, count, device = batch.partition, len(batch.weights), statistics.device
    addresses = [address for row in batch.addresses for address in row or [0] * count]
    is_aligned = reduce(or_, addresses[: 3 * count]) % 16 == 0
    # Gradients move from step to step. From pinned memory, the copy does not wait for the GPU.
    table = torch.frombuffer(array("q", [*addresses, *batch.noise_offsets]), dtype=torch.int64)
    neurons, width, stride = partition.neurons, partition.width, partition.stride or 1
    tile = _tile(width, stride)
    run = neurons if stride == 1 else stride  # Of neurons that lie side by side.
    programs = neurons // run * -(-run // tile["tile_neurons"])
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        step_neurons[(count * programs,)](
            table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table,
            statistics,
            count,
            programs,
            neurons,
            stride,
            0xFFFF if batch.stochastic else 0,
            *batch.scalars,
            width=width,
            weight_type=_DTYPES[batch.weights[0].dtype],
            gradient_type=_DTYPES[batch.gradients[0].dtype],
            momentum_type=_DTYPES[batch.momenta[0].dtype],
            is_aligned=is_aligned,
            by_column=stride > 1,
            measures=measures,
            applies=applies,
            **tile,
        )


@cache
def _tile(width: int, stride: int) -> dict[str, Any]:
    """How many neurons a program takes, how many weights of each at a time, and its warps."""
    if stride > 1:
        neurons, weights = 64, 32
    else:
        weights = min(1 << (width - 1).bit_length(), 4096)
        neurons = max(1, 1024 // weights)
    tile = {"tile_neurons": neurons, "tile_width": weights}
    return tile | {"num_warps": neurons * weights // 256, "enable_fp_fusion": True}
