"""The numba back end: which batches its kernels take, and how threads divide the work."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from .._math.partition import Partition
from .._math.update import Batch, variance_dtype
from . import cpu_kernels

ON_GPU = False

# A number of the type that stands for each dtype in the kernels.
_LIKE = {
    torch.float64: np.float64(0),
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.int8: np.int8(0),
}
# An x86 without F16C has no instruction that converts float16.
_NARROW = {torch.float32, torch.bfloat16, torch.int8}
_NARROW |= {torch.float16} if get_host_cpu_features().get("f16c", True) else set()
_WIDEST = 2**20  # A neuron's sum is made in float32.
_CHUNK = 2**20  # The weights that a thread takes at a time: under a millisecond of work.

Task = Callable[[], None]


def supports(batch: Batch) -> bool:
    """Whether the kernels take these dtypes and neurons."""
    dtypes = {tensors[0].dtype for tensors in (batch.weights, batch.gradients, batch.momenta)}
    return (dtypes <= _NARROW or dtypes == {torch.float64}) and batch.partition.width <= _WIDEST


def takes_one_pass(partition: Partition) -> bool:
    """Whether `step` takes these blocks: equal runs of whole rows."""
    return partition.stride == 1 and len(partition.pattern) == 1 and not partition.has_pool


def step(*batches: Batch) -> None:
    """The whole step."""
    _run([task for batch in batches for task in _tasks(cpu_kernels.step_rows, batch)], batches)


def measure(batch: Batch) -> Tensor:
    """As in `_math/update.py`."""
    by_row, statistics = batch.partition.stride == 1, batch.new_statistics()
    kernel = cpu_kernels.measure_rows if by_row else cpu_kernels.measure_columns
    _run(_tasks(kernel, batch, statistics), [batch])
    return statistics


def apply(batch: Batch, statistics: Tensor) -> None:
    """As in `_math/update.py`."""
    kernel = cpu_kernels.apply_rows if batch.partition.stride == 1 else cpu_kernels.apply_columns
    _run(_tasks(kernel, batch, statistics), [batch])


def _tasks(
    kernel: Callable[..., None], batch: Batch, statistics: Tensor | None = None
) -> list[Task]:
    """The kernel's calls that cover a batch, in chunks."""
    partition, count = batch.partition, len(batch.weights)
    table = np.zeros((8, count), np.int64)
    for row, addresses in enumerate(batch.addresses):
        table[row] = addresses or 0
    if statistics is not None:
        rows = np.arange(2 * count).reshape(2, count)
        table[5:7] = statistics.data_ptr() + rows * partition.neurons * statistics.element_size()
    table[7] = batch.noise_offsets

    real: Any = _LIKE[variance_dtype(batch.weights[0].dtype)]
    like = (*(_LIKE[t[0].dtype] for t in (batch.weights, batch.gradients, batch.momenta)), real)
    scalars = (*map(type(real), batch.scalars), np.uint32(0xFFFF if batch.stochastic else 0))
    stride, span = partition.stride or 1, partition.pattern[0].span if statistics is None else 1
    layout, neurons = (partition.neurons, partition.width, stride, span), count * partition.neurons
    unit = stride * span  # Whole blocks, or whole slabs of columns, which are then read in order.
    size = -(-_CHUNK // (partition.width * unit)) * unit
    return [
        partial(kernel, table, like, scalars, layout, start, min(start + size, neurons))
        for start in range(0, neurons, size)
    ]


def _run(tasks: Sequence[Task], batches: Sequence[Batch]) -> None:
    """Run the tasks on as many threads as torch uses. Their number changes no result."""
    queue = iter(tasks)

    def work() -> None:
        for task in queue:
            task()

    weights = sum(len(batch.weights) * batch.weights[0].numel() for batch in batches)
    helpers = min(torch.get_num_threads(), weights // _CHUNK) - 1
    others = [_pool(os.getpid()).submit(work) for _ in range(helpers)]
    try:
        work()
    finally:
        wait(others)  # Also after an interrupt: they write to memory that only the caller holds.
    for other in others:
        other.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads that last, since new ones take milliseconds to get a core. A fork needs its own."""
    return ThreadPoolExecutor(os.cpu_count(), "adam-mini")
