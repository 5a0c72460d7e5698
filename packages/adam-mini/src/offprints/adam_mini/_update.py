r"""Adam-mini's update, in torch operations that work in place on any device.

$$ m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
   v_b \leftarrow \beta_2 v_b + (1 - \beta_2) \operatorname{mean}_{i \in b} g_i^2 $$

$$ p \leftarrow (1 - \eta\lambda) p
   - \frac{\eta}{1 - \beta_1^t} \frac{m}{\sqrt{v_b / (1 - \beta_2^t)} + \epsilon} $$
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ._partition import Partition

# Where dtypes differ, a CPU operation first copies its operands into the widest. It is handed
# about this many weights at a time, so that the copies stay small.
_PIECE = 2**18
_PLAIN = {Tensor, torch.nn.Parameter}  # A subclass may keep its data in any way.


class Rates(NamedTuple):
    """The scalars of one step."""

    keep: float  # 1 − ηλ
    momentum_gain: float  # 1 − β₁
    variance_gain: float  # 1 − β₂
    step_size: float  # η / (1 − β₁ᵗ)
    unbias: float  # 1 / √(1 − β₂ᵗ)
    eps: float

    @classmethod
    def at(
        cls, step: int, *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> "Rates":
        """The rates of step t, which counts from 1."""
        beta1, beta2 = betas
        step_size, unbias = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return cls(1 - lr * weight_decay, 1 - beta1, 1 - beta2, step_size, unbias, eps)


@dataclass(slots=True)
class Job:
    """One parameter's step. `variance` has one entry a block, and the others one a weight."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    variance: Tensor
    partition: Partition
    rates: Rates

    def is_dense(self) -> bool:
        """Whether a kernel may treat the tensors as plain row-major memory on one device."""
        p, g, m, v = self.weight, self.gradient, self.momentum, self.variance
        if not ({type(p), type(g), type(m), type(v)} <= _PLAIN):
            return False
        # Autograd may give zeros that have no memory, or memory whose sign is still to be flipped.
        real = p.data_ptr() and g.data_ptr() and m.data_ptr() and v.data_ptr() and not g.is_neg()
        ordered = (
            p.is_contiguous() and g.is_contiguous() and m.is_contiguous() and v.is_contiguous()
        )
        return bool(real) and ordered and p.device == g.device == m.device == v.device


def variance_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least float32: in bfloat16, v·β₂ rounds back to v, and in float16 g² underflows."""
    return torch.promote_types(dtype, torch.float32)


def neuron_sums(job: Job) -> Tensor:
    """Each neuron's sum of g², in a shape that broadcasts against the gradient."""
    gradient, axes, dtype = job.gradient, job.partition.summed_axes, job.variance.dtype
    if not axes:
        return gradient.to(dtype).square()
    if _is_one_piece(gradient, same_dtype=gradient.dtype == dtype):
        return torch.linalg.vector_norm(gradient, dim=axes, keepdim=True, dtype=dtype).square_()
    shape = [1 if axis in axes else size for axis, size in enumerate(gradient.shape)]
    sums = job.variance.new_zeros(shape)
    for piece in _pieces(gradient.shape):
        own = tuple(slice(None) if axis in axes else cut for axis, cut in enumerate(piece))
        sums[own] += gradient[piece].to(dtype).square().sum(axes, keepdim=True)
    return sums


def advance_variance(job: Job, block_sums: Tensor) -> Tensor:
    """Update v from each block's sum of g², and return the factor on m for each neuron."""
    rates = job.rates
    job.variance.lerp_(job.partition.mean(block_sums), rates.variance_gain)
    divisor = job.variance.sqrt().mul_(rates.unbias).add_(rates.eps)
    return job.partition.spread(divisor.reciprocal_().mul_(rates.step_size))


def move(job: Job, factor: Tensor) -> None:
    """Update m, and then p by `factor` times m."""
    tensors = (job.weight, job.gradient, job.momentum, factor.expand_as(job.weight))
    if _is_one_piece(job.weight, same_dtype=all(t.dtype == factor.dtype for t in tensors)):
        return _move(*tensors, job.rates)
    for piece in _pieces(job.weight.shape):
        p, g, m, its_factor = (tensor[piece] for tensor in tensors)
        _move(p, g, m, its_factor, job.rates)


def _move(p: Tensor, g: Tensor, m: Tensor, factor: Tensor, rates: Rates) -> None:
    if m.dtype == g.dtype:
        m.lerp_(g, rates.momentum_gain)
    else:
        m.mul_(1 - rates.momentum_gain).add_(g, alpha=rates.momentum_gain)
    if rates.keep != 1:
        p.mul_(rates.keep)
    p.addcmul_(m, factor, value=-1)


def _is_one_piece(tensor: Tensor, *, same_dtype: bool) -> bool:
    return same_dtype or not tensor.is_cpu or tensor.numel() <= _PIECE


def _pieces(shape: torch.Size) -> Iterable[tuple[slice, ...]]:
    """Indices that cover a tensor, at most `_PIECE` weights at a time."""
    steps = [max(1, _PIECE // shape[axis + 1 :].numel()) for axis in range(len(shape))]
    pairs = zip(shape, steps, strict=True)
    return product(*([slice(at, at + step) for at in range(0, size, step)] for size, step in pairs))
