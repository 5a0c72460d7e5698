r"""Muon's direction: the momentum, with its singular values all brought near to 1.

$$ X \leftarrow a X + (b A + c A^2) X, \qquad A = X X^\top $$

These are the iterations of `torch.optim.Muon`, which takes one matrix at a time.
"""

import math

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS, _SMALLEST_NORM = 5, 1e-7


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz iterations on each matrix, shape `(..., rows, columns)`."""
    x = matrices.flatten(end_dim=-3)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=_SMALLEST_NORM)
    is_tall = x.shape[1] > x.shape[2]  # Then the same product is cheaper from the other side.
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=_A)
    return x.view(matrices.shape)


def update_scale(shape: tuple[int, ...]) -> float:
    """The factor that gives an orthogonal update the root mean square of AdamW's, about 0.2."""
    return 0.2 * math.sqrt(max(shape[-2:]))
