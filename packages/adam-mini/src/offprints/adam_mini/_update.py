r"""Adam-mini's update, in torch operations that work in place on any device.

$$ m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
   v_b \leftarrow \beta_2 v_b + (1 - \beta_2) \operatorname{mean}_{i \in b} g_i^2 $$

$$ p \leftarrow (1 - \eta\lambda) p
   - \frac{\eta}{1 - \beta_1^t} \frac{m}{\sqrt{v_b / (1 - \beta_2^t)} + \epsilon} $$
"""

from dataclasses import dataclass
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
        return (
            {type(p), type(g), type(m), type(v)} <= _PLAIN
            and p.device == g.device == m.device == v.device
            and (
                p.is_contiguous() and g.is_contiguous() and m.is_contiguous() and v.is_contiguous()
            )
        )


def variance_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least float32: in bfloat16, v·β₂ rounds back to v, and in float16 g² underflows."""
    return torch.promote_types(dtype, torch.float32)


def neuron_sums(job: Job) -> Tensor:
    """Each neuron's sum of g², in a shape that broadcasts against the gradient."""
    gradient, axes, dtype = job.gradient, job.partition.summed_axes, job.variance.dtype
    if not axes:
        return gradient.to(dtype).square()
    if (rows := _rows_in_piece(job, gradient.dtype == dtype)) is None:
        return torch.linalg.vector_norm(gradient, dim=axes, keepdim=True, dtype=dtype).square_()
    sums = (piece.to(dtype).square().sum(axes, keepdim=True) for piece in gradient.split(rows))
    return sum(sums, start=next(sums)) if 0 in axes else torch.cat(list(sums))


def advance_variance(job: Job, block_sums: Tensor) -> Tensor:
    """Update v from each block's sum of g², and return the factor on m for each neuron."""
    rates = job.rates
    job.variance.lerp_(job.partition.mean(block_sums), rates.variance_gain)
    divisor = job.variance.sqrt().mul_(rates.unbias).add_(rates.eps)
    return job.partition.spread(divisor.reciprocal_().mul_(rates.step_size))


def move(job: Job, factor: Tensor) -> None:
    """Update m, and then p by `factor` times m."""
    tensors = (job.weight, job.gradient, job.momentum, factor.expand_as(job.weight))
    rows = _rows_in_piece(job, all(tensor.dtype == factor.dtype for tensor in tensors))
    pieces = zip(*(tensor.split(rows) for tensor in tensors), strict=True) if rows else [tensors]
    keep, gain = job.rates.keep, job.rates.momentum_gain
    for weight, gradient, momentum, factor in pieces:
        if momentum.dtype == gradient.dtype:
            momentum.lerp_(gradient, gain)
        else:
            momentum.mul_(1 - gain).add_(gradient, alpha=gain)
        if keep != 1:
            weight.mul_(keep)
        weight.addcmul_(momentum, factor, value=-1)


def _rows_in_piece(job: Job, same_dtype: bool) -> int | None:
    """How many rows to take at a time, or None for all."""
    weight = job.weight
    if same_dtype or not weight.is_cpu or weight.numel() <= _PIECE:
        return None
    return max(1, _PIECE * len(weight) // weight.numel())
