"""A constant sparse matrix times dense features, with a quick backward pass."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A matrix in both CSR and CSC form, as torch would transpose it in each backward pass.

    Attributes:
        values: The entries, row by row.
        by_row: Their columns, and where each row starts.
        by_column: The same for the transpose.
        order: Where each entry of the transpose is in `values`.
    """

    values: Tensor
    by_row: tuple[Tensor, Tensor]
    by_column: tuple[Tensor, Tensor]
    order: Tensor

    @classmethod
    def of(cls, matrix: sparse.csr_array, like: Tensor) -> "SparseMatrix":
        """On the device of `like`, and with its dtype."""

        def moved(numbers: np.ndarray) -> Tensor:
            return torch.from_numpy(numbers).to(like.device, torch.long)

        places = (np.arange(matrix.nnz), matrix.indices, matrix.indptr)
        columns = sparse.csr_array(places, shape=matrix.shape).tocsc()
        return cls(
            torch.from_numpy(matrix.data).to(like),
            (moved(matrix.indices), moved(matrix.indptr[:-1])),
            (moved(columns.indices), moved(columns.indptr[:-1])),
            moved(columns.data),
        )

    def dropout(self, rate: float, *, training: bool) -> "SparseMatrix":
        """Dropout on the entries."""
        return replace(self, values=functional.dropout(self.values, rate, training))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _Product.apply(dense, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        dense, ctx.matrix = inputs
        return _weighted_sums(dense, *ctx.matrix.by_row, ctx.matrix.values)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None]:
        values = ctx.matrix.values.index_select(0, ctx.matrix.order)
        return _weighted_sums(gradients[0], *ctx.matrix.by_column, values), None


def _weighted_sums(dense: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    table = dense.detach().contiguous()
    return functional.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)
