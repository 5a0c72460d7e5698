"""Cut a block-diagonal matrix into stacks of small dense blocks, and large sparse ones."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from .operator import Floats, Ints

DENSE_NODES = 256  # About where an iterative solver starts to win.
_STACK_ENTRIES = 2**22


def diagonal_blocks(
    matrix: sparse.csr_array, block_ids: Ints
) -> Iterator[tuple[Ints, Ints, Floats | sparse.csr_array]]:
    """Yield (block ids, nodes, entries), with `nodes` of shape `(blocks, size)`.

    Small blocks of one size come together, with entries of shape `(blocks, size, size)`. A
    large one comes alone, and sparse.

    Args:
        matrix: No entry may join two blocks.
        block_ids: Each row's block, in any order.
    """
    sizes = np.bincount(block_ids)
    order = np.lexsort((block_ids, sizes[block_ids]))
    if (np.diff(order) != 1).any():
        matrix = matrix[order][:, order]
    start = 0
    for size, count in zip(*np.unique(sizes[sizes > 0], return_counts=True), strict=True):
        step = _STACK_ENTRIES // size**2 if size <= DENSE_NODES else 1
        for done in range(0, count, step):
            end = start + min(step, count - done) * size
            nodes, part = order[start:end].reshape(-1, size), matrix[start:end, start:end]
            yield (
                block_ids[nodes[:, 0]],
                nodes,
                _stacked(part, size) if size <= DENSE_NODES else part,
            )
            start = end


def _stacked(part: sparse.csr_array, size: int) -> Floats:
    entries, stack = part.tocoo(), np.zeros((part.shape[0], size))
    stack[entries.row, entries.col % size] = entries.data
    return stack.reshape(-1, size, size)
