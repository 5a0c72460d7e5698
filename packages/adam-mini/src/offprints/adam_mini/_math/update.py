r"""Adam-mini's update, in torch operations that work in place on any device.

$$ m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad
   v_b \leftarrow \beta_2 v_b + (1 - \beta_2) \operatorname{mean}_{i \in b} g_i^2 $$

$$ p \leftarrow (1 - \eta\lambda) p
   - \frac{\eta}{1 - \beta_1^t} \frac{m}{\sqrt{v_b / (1 - \beta_2^t)} + \epsilon} $$

A step is `measure`, `update_variances` and `apply`. The kernels offer the first and the last too,
and all three in one pass over memory where each neuron is a block.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .partition import Partition
from .rounding import noise_like, round_float, round_int8, scale_of

# What needs temporaries is done for about this many weights at a time.
_CPU_PIECE, _ACCELERATOR_PIECE = 2**16, 2**24


class StepScalars(NamedTuple):
    """The scalars of one step."""

    decay_factor: float  # 1 − ηλ
    momentum_gain: float  # 1 − β₁
    variance_gain: float  # 1 − β₂
    step_size: float  # η / (1 − β₁ᵗ)
    bias_correction: float  # 1 / √(1 − β₂ᵗ)
    eps: float
    lookahead: float = 0.0  # The weights move along m + lookahead · (g − m), as for Nesterov.

    @classmethod
    def at(
        cls, step: int, *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> "StepScalars":
        """The scalars of step t, which counts from 1."""
        beta1, beta2 = betas
        step_size, bias_correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return cls(1 - lr * weight_decay, 1 - beta1, 1 - beta2, step_size, bias_correction, eps)


@dataclass
class Batch:
    """Parameters with the same blocks, dtype, device and scalars, which take a step together.

    Attributes:
        variances: The second moments, with one entry a block. Muon has none.
        scales: If the momenta are int8, what 1 stands for in each neuron. Otherwise empty.
        noise_offsets: Where each parameter's rounding starts in the stream of noise.
        stochastic: Whether 16-bit weights are rounded stochastically. Momenta always are.
    """

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    momenta: Sequence[Tensor]
    variances: Sequence[Tensor]
    scales: Sequence[Tensor]
    noise_offsets: Sequence[int]
    partition: Partition
    scalars: StepScalars
    stochastic: bool

    @cached_property
    def addresses(self) -> list[list[int]]:
        """Where p, g, m, v and the scales are in memory, for a kernel."""
        columns = (self.weights, self.gradients, self.momenta, self.variances, self.scales)
        return [list(map(Tensor.data_ptr, tensors)) for tensors in columns]

    def split(self, size: int) -> Iterator["Batch"]:
        """Batches of at most `size` parameters, but of at least one."""
        names = ("weights", "gradients", "momenta", "variances", "scales", "noise_offsets")
        for start in range(0, len(self.weights), size := max(1, size)):
            yield replace(self, **{n: getattr(self, n)[start : start + size] for n in names})

    def new_statistics(self) -> Tensor:
        """Room for two numbers a neuron, shape `(2, parameters, neurons)`."""
        weight, shape = self.weights[0], (2, len(self.weights), self.partition.neurons)
        return torch.empty(shape, dtype=variance_dtype(weight.dtype), device=weight.device)


def variance_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least float32: in bfloat16, v·β₂ rounds back to v, and in float16 g² underflows."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def measure(batch: Batch) -> Tensor:
    """Each neuron's sum of g², and the scale of its new momentum if that is int8.

    Returns:
        Both, shape `(2, parameters, neurons)`.
    """
    statistics, partition = batch.new_statistics().zero_(), batch.partition
    axes, dtype = partition.summed_axes, statistics.dtype
    for index, gradient in enumerate(batch.gradients):
        sums, peaks = statistics[:, index].view(2, *partition.neuron_shape)
        in_one_piece = not batch.scales and (gradient.dtype == dtype or not gradient.is_cpu)
        for piece, neurons in _pieces(gradient, axes, in_one_piece):
            g = gradient[piece]
            norms = torch.linalg.vector_norm(g, 2, axes, keepdim=True, dtype=dtype) if axes else g
            sums[neurons] += norms.to(dtype).square()
            if batch.scales:
                m = batch.momenta[index][piece].to(dtype)
                m *= batch.scales[index].view_as(sums)[neurons]
                m.lerp_(g.to(dtype), batch.scalars.momentum_gain)
                peaks[neurons] = peaks[neurons].maximum(m.abs_().amax(axes, keepdim=True))
    if batch.scales:
        statistics[1] = scale_of(statistics[1])
    return statistics


def update_variances(batch: Batch, sums: Tensor) -> Tensor:
    """Update v from each neuron's sum of g². Return each neuron's factor, which multiplies m."""
    partition, scalars = batch.partition, batch.scalars
    means = partition.mean(partition.pool(sums))
    variances = torch.stack(list(batch.variances)).to(means).lerp_(means, scalars.variance_gain)
    torch._foreach_copy_(list(batch.variances), variances.unbind())
    divisors = variances.sqrt_().mul_(scalars.bias_correction).add_(scalars.eps)
    return partition.spread(divisors.reciprocal_().mul_(scalars.step_size))


def apply(batch: Batch, statistics: Tensor) -> None:
    """Update m, decay the weights, and subtract each neuron's factor times m from them.

    Args:
        batch: The parameters.
        statistics: As from `measure`, but with the factors in the place of the sums.
    """
    scalars, partition, dtype = batch.scalars, batch.partition, statistics.dtype
    for index, tensors in enumerate(
        zip(batch.weights, batch.gradients, batch.momenta, strict=True)
    ):
        factor, new_scale = statistics[:, index].view(2, *partition.neuron_shape)
        offset, is_exact = batch.noise_offsets[index], all(t.dtype == dtype for t in tensors)
        for piece, neurons in _pieces(tensors[0], partition.summed_axes, is_exact):
            weight, gradient, momentum = (tensor[piece] for tensor in tensors)
            p, g, m = weight.to(dtype), gradient.to(dtype), momentum.to(dtype)
            if batch.scales:
                m *= batch.scales[index].view_as(factor)[neurons]

            m.lerp_(g, scalars.momentum_gain)
            if scalars.decay_factor != 1:
                p *= scalars.decay_factor
            direction = m.lerp(g, scalars.lookahead) if scalars.lookahead else m
            p.addcmul_(direction, factor[neurons], value=-1)

            if not is_exact:
                weight_noise, momentum_noise = noise_like(p, offset)
                offset += p.numel()
                _store(weight, p, weight_noise if batch.stochastic else weight_noise.fill_(0x8000))
                _store(momentum, m, momentum_noise, new_scale[neurons])
        if batch.scales:
            batch.scales[index].copy_(new_scale.flatten())


def _store(target: Tensor, values: Tensor, noise: Tensor, scale: Tensor | None = None) -> None:
    if target.dtype == torch.int8 and scale is not None:
        values = round_int8(values, scale, noise)
    elif target.element_size() == 2:
        values = round_float(values, target.dtype, noise)
    target.copy_(values)


def _pieces(
    tensor: Tensor, summed_axes: tuple[int, ...], in_one_piece: bool
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Indices that cover a tensor in row-major order, each with the index of its neurons."""
    shape, most = tensor.shape, _CPU_PIECE if tensor.is_cpu else _ACCELERATOR_PIECE
    if not tensor.numel():
        return
    if in_one_piece or tensor.numel() <= most:
        yield (), ()
        return
    steps = [max(1, most // shape[axis + 1 :].numel()) for axis in range(len(shape))]
    pairs = zip(shape, steps, strict=True)
    cuts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in pairs)
    for piece in product(*cuts):
        yield piece, tuple(slice(None) if a in summed_axes else cut for a, cut in enumerate(piece))
