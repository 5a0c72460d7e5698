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

from .partition import Partition

# With mixed dtypes, a CPU operation first copies its operands into the widest. It is given about
# this many weights at a time, so that the copies stay small.
_PIECE = 2**18
_PLAIN_TENSOR_TYPES = {Tensor, torch.nn.Parameter}  # A subclass may keep its data in any way.


class StepScalars(NamedTuple):
    """The scalars of one step."""

    decay_factor: float  # 1 − ηλ
    momentum_gain: float  # 1 − β₁
    variance_gain: float  # 1 − β₂
    step_size: float  # η / (1 − β₁ᵗ)
    bias_correction: float  # 1 / √(1 − β₂ᵗ)
    eps: float

    @classmethod
    def at(
        cls, step: int, *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> "StepScalars":
        """The scalars of step t, which counts from 1."""
        beta1, beta2 = betas
        step_size, bias_correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return cls(1 - lr * weight_decay, 1 - beta1, 1 - beta2, step_size, bias_correction, eps)


@dataclass(slots=True)
class ParameterStep:
    """The tensors of one parameter's step. `variance`, the second moment, has one entry a block."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    variance: Tensor
    partition: Partition
    scalars: StepScalars

    def is_dense(self) -> bool:
        """Whether a kernel may treat the tensors as plain row-major memory on one device."""
        p, g, m, v = self.weight, self.gradient, self.momentum, self.variance
        if not ({type(p), type(g), type(m), type(v)} <= _PLAIN_TENSOR_TYPES):
            return False
        # Autograd may give zeros that have no memory, or memory whose sign is still to be flipped.
        has_memory = (
            p.data_ptr() and g.data_ptr() and m.data_ptr() and v.data_ptr() and not g.is_neg()
        )
        ordered = (
            p.is_contiguous() and g.is_contiguous() and m.is_contiguous() and v.is_contiguous()
        )
        return bool(has_memory) and ordered and p.device == g.device == m.device == v.device


def variance_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least float32: in bfloat16, v·β₂ rounds back to v, and in float16 g² underflows."""
    return torch.promote_types(dtype, torch.float32)


def neuron_sums(job: ParameterStep) -> Tensor:
    """Each neuron's sum of g², in a shape that broadcasts against the gradient."""
    gradient, axes, dtype = job.gradient, job.partition.summed_axes, job.variance.dtype
    if not axes:
        return gradient.to(dtype).square()
    if _is_one_piece(gradient, same_dtype=gradient.dtype == dtype):
        return torch.linalg.vector_norm(gradient, dim=axes, keepdim=True, dtype=dtype).square_()
    shape = [1 if axis in axes else size for axis, size in enumerate(gradient.shape)]
    sums = job.variance.new_zeros(shape)
    for piece in _pieces(gradient.shape):
        sum_index = tuple(slice(None) if axis in axes else cut for axis, cut in enumerate(piece))
        sums[sum_index] += gradient[piece].to(dtype).square().sum(axes, keepdim=True)
    return sums


def update_variance(job: ParameterStep, block_sums: Tensor) -> Tensor:
    """Update v from each block's sum of g². Return each neuron's step size, which multiplies m."""
    scalars = job.scalars
    job.variance.lerp_(job.partition.mean(block_sums), scalars.variance_gain)
    divisor = job.variance.sqrt().mul_(scalars.bias_correction).add_(scalars.eps)
    return job.partition.spread(divisor.reciprocal_().mul_(scalars.step_size))


def update_weights(job: ParameterStep, factor: Tensor) -> None:
    """Update the momentum m, decay the weights, and subtract `factor` times m from them."""
    tensors = (job.weight, job.gradient, job.momentum, factor.expand_as(job.weight))
    if _is_one_piece(job.weight, same_dtype=all(t.dtype == factor.dtype for t in tensors)):
        return _update_piece(*tensors, job.scalars)
    for piece in _pieces(job.weight.shape):
        p, g, m, piece_factor = (tensor[piece] for tensor in tensors)
        _update_piece(p, g, m, piece_factor, job.scalars)


def _update_piece(p: Tensor, g: Tensor, m: Tensor, factor: Tensor, scalars: StepScalars) -> None:
    if m.dtype == g.dtype:
        m.lerp_(g, scalars.momentum_gain)
    else:
        m.mul_(1 - scalars.momentum_gain).add_(g, alpha=scalars.momentum_gain)
    if scalars.decay_factor != 1:
        p.mul_(scalars.decay_factor)
    p.addcmul_(m, factor, value=-1)


def _is_one_piece(tensor: Tensor, *, same_dtype: bool) -> bool:
    return same_dtype or not tensor.is_cpu or tensor.numel() <= _PIECE


def _pieces(shape: torch.Size) -> Iterable[tuple[slice, ...]]:
    """Indices that cover a tensor, at most `_PIECE` weights at a time."""
    steps = [max(1, _PIECE // shape[axis + 1 :].numel()) for axis in range(len(shape))]
    pairs = zip(shape, steps, strict=True)
    return product(*([slice(at, at + step) for at in range(0, size, step)] for size, step in pairs))
