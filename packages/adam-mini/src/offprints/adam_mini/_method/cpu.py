"""The numba back end: which parameters its kernels support, and how threads divide the work."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import torch

from .._math.partition import Partition, block_of_neuron, block_sizes
from .._math.update import ParameterStep
from .cpu_kernels import Integers, step_runs, step_scattered

_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_CHUNK_SIZE = 2**21  # The weights that a thread takes at a time: about a millisecond of work.


def can_fuse(job: ParameterStep) -> bool:
    """Whether the kernels support this parameter's dtype, device and memory layout."""
    dtype = job.weight.dtype
    return (
        dtype in _DTYPES
        and job.weight.is_cpu
        and job.partition.stride is not None
        and job.is_dense()
        and job.gradient.dtype == job.momentum.dtype == job.variance.dtype == dtype
    )


def step(jobs: Sequence[ParameterStep]) -> None:
    """Step these parameters on as many threads as torch uses. Their number changes no result."""
    tasks: list[Callable[[], None]] = []
    for dtype in {job.weight.dtype for job in jobs}:
        tasks += _tasks([job for job in jobs if job.weight.dtype == dtype], _DTYPES[dtype])
    weights = sum(job.partition.neurons * job.partition.width for job in jobs)
    _run_in_threads(tasks, threads=min(torch.get_num_threads(), 1 + weights // _CHUNK_SIZE))
    # Autograd cannot see these writes, and must still notice a weight that changed under it.
    torch.autograd.graph.increment_version([job.weight for job in jobs])


def _tasks(jobs: Sequence[ParameterStep], dtype: type) -> list[Callable[[], None]]:
    tensors = [t for job in jobs for t in (job.weight, job.gradient, job.momentum, job.variance)]
    addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64).reshape(-1, 4)
    scalars = np.array([rate for job in jobs for rate in job.scalars], dtype).reshape(len(jobs), -1)
    partitions = tuple(job.partition for job in jobs)
    tasks: list[Callable[[], None]] = [
        partial(step_scattered, addresses[index], scalars[index], *_scatter_arguments(job))
        for index, job in enumerate(jobs)
        if not _is_consecutive(job.partition)
    ]
    return tasks + [partial(step_runs, addresses, scalars, runs) for runs in _chunks(partitions)]


def _run_in_threads(tasks: Sequence[Callable[[], None]], threads: int) -> None:
    # Plain threads, made for each step: numba's own pool does not survive a fork, or two callers.
    queue = iter(tasks)

    def work() -> None:
        for task in queue:
            task()

    if threads == 1:
        return work()
    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()


def _is_consecutive(partition: Partition) -> bool:
    return partition.stride == 1 and not partition.has_pool


def _scatter_arguments(job: ParameterStep) -> tuple[Integers, Integers, int, int | None]:
    """The arguments of `step_scattered` that say which weights belong to which block."""
    partition = job.partition
    blocks, sizes = block_of_neuron(partition, job.variance), block_sizes(partition, job.variance)
    return blocks.numpy(), sizes.numpy(), partition.width, partition.stride


@lru_cache(maxsize=256)
def _chunks(partitions: tuple[Partition, ...]) -> list[Integers]:
    """Split the runs of consecutive blocks into chunks of about `_CHUNK_SIZE` weights."""
    chunks, weights = [], _CHUNK_SIZE
    for index, partition in enumerate(partitions):
        if not _is_consecutive(partition):
            continue
        for first_weight, block_size, first_block, blocks in _runs(partition):
            if weights >= _CHUNK_SIZE:
                chunks.append([])
                weights = 0
            chunks[-1].append((index, first_weight, block_size, first_block, blocks))
            weights += block_size * blocks
    return [np.array(chunk, np.int64) for chunk in chunks]


def _runs(partition: Partition) -> Generator[tuple[int, int, int, int]]:
    """(first weight, weights in a block, first block, blocks) for stretches of equal blocks."""
    if len(partition.pattern) == 1:
        pattern = [(partition.neurons, partition.pattern[0].span)]
    else:
        pattern = partition.pattern * (partition.neurons // partition.period)
    weight = block = 0
    for neurons, span in pattern:
        size, left = span * partition.width, neurons // span
        while left:
            count = min(left, max(1, _CHUNK_SIZE // size))
            yield weight, size, block, count
            weight, block, left = weight + count * size, block + count, left - count
