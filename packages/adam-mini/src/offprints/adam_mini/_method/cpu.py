"""The numba back end: which batches its kernels take, and how threads divide the work."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.threads import as_completed

from .._math.update import Batch, update_variances, variance_dtype
from . import cpu_kernels

NEEDS_SELF_TEST = False

# A number of the type that stands for each dtype in the kernels.
_LIKE = {
    torch.float64: np.float64(0),
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.int8: np.int8(0),
}
_FEWEST_FOR_A_THREAD = 2**20  # Weights: half a millisecond of work.


def supports(batch: Batch) -> bool:
    """Whether the kernels take these dtypes."""
    return all(t[0].dtype in _LIKE for t in (batch.weights, batch.gradients, batch.momenta))


def step(batch: Batch) -> None:
    """The whole step, for a batch in which each neuron is a block."""
    if batch.partition.stride == 1:
        return _run(cpu_kernels.step_rows, batch)
    statistics = measure(batch)
    statistics[0] = update_variances(batch, statistics[0])
    apply(batch, statistics)


def measure(batch: Batch) -> Tensor:
    """As in `_math/update.py`."""
    by_row, statistics = batch.partition.stride == 1, batch.new_statistics()
    _run(cpu_kernels.measure_rows if by_row else cpu_kernels.measure_columns, batch, statistics)
    return statistics


def apply(batch: Batch, statistics: Tensor) -> None:
    """As in `_math/update.py`."""
    by_row = batch.partition.stride == 1
    _run(cpu_kernels.apply_rows if by_row else cpu_kernels.apply_columns, batch, statistics)


def _run(kernel: Callable[..., None], batch: Batch, statistics: Tensor | None = None) -> None:
    """Run a kernel on as many threads as torch uses. Their number changes no result."""
    partition, count = batch.partition, len(batch.weights)
    table = np.zeros((8, count), np.int64)
    columns = (batch.weights, batch.gradients, batch.momenta, batch.variances, batch.scales)
    for row, tensors in zip(table, columns, strict=False):
        if tensors:
            row[:] = list(map(Tensor.data_ptr, tensors))
    if statistics is not None:
        rows = np.arange(2 * count).reshape(2, count)
        table[5:7] = statistics.data_ptr() + rows * partition.neurons * statistics.element_size()
    table[7] = batch.noise_offsets

    real: Any = _LIKE[variance_dtype(batch.weights[0].dtype)]
    like = (*(_LIKE[tensors[0].dtype] for tensors in columns[:3]), real)
    scalars = (*map(type(real), batch.scalars), np.uint32(0xFFFF if batch.stochastic else 0))
    layout, neurons = (
        (partition.neurons, partition.width, partition.stride),
        count * partition.neurons,
    )
    threads = min(
        torch.get_num_threads(), neurons, 1 + neurons * partition.width // _FEWEST_FOR_A_THREAD
    )

    def work(part: int) -> None:
        kernel(
            table, like, scalars, layout, neurons * part // threads, neurons * (part + 1) // threads
        )

    # Threads made for each call: numba's own pool does not survive a fork, or two callers.
    list(as_completed(work, range(threads), threads))
