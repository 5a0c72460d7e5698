"""The loss from both models' last hidden states, with only a chunk of the logits at any time.

The gradient is formed while a chunk's logits exist, so the backward pass has nothing to recompute:
the student's LM head costs three matrix products and the teacher's one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from offprints.shared.lm.scoring import LogitSoftcap
from offprints.shared.torch_utils import at_least_float32

from .gradient import TERMS, terms_and_gradient, token_losses
from .loss import Objective

# Pairs of (logits made by one matrix product, logits scored at once). On a CPU the second number is
# for each thread, and small enough for the block to stay in its cache while it is scored.
CPU_BUDGET, ACCELERATOR_BUDGET = (2**25, 2**18), (2**27, 2**25)


@dataclass(frozen=True)
class LazyLogits:
    """Logits that are computed a chunk at a time, as `softcap(states @ weight.T + bias)`.

    Attributes:
        states: Shape `(tokens, width)`. Without a `weight`, they are the logits themselves.
    """

    states: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    softcap: LogitSoftcap = field(default_factory=LogitSoftcap)

    @property
    def vocabulary(self) -> int:
        return self.states.shape[1] if self.weight is None else self.weight.shape[0]

    def apply_softcap(self, raw: Tensor) -> Tensor:
        """The logits, in float32 or wider, from the LM head's output."""
        return self.softcap(at_least_float32(raw))

    def softcap_backward(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """Turn a gradient of the logits into that of the LM head's output, in place."""
        scale, cap = self.softcap.scale, self.softcap.cap
        if cap is not None:
            gradient.mul_(1 - (logits / cap).square_())
        return gradient if scale == 1 else gradient.mul_(scale)


def chunked_loss(
    student: LazyLogits, teacher: LazyLogits | None, labels: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """The summed loss, which can be differentiated once, and each token's `TERMS`."""
    inputs = student.states, student.weight, student.bias
    wanted = [part is not None and part.requires_grad for part in inputs]
    sums = _HeadGradients(student, wanted) if torch.is_grad_enabled() and any(wanted) else None
    with torch.no_grad(), torch.autocast(labels.device.type, enabled=False):
        terms = _score_chunks(student, teacher, labels, objective, sums)
        loss = token_losses(terms, objective).sum()
    return (loss if sums is None else _PrecomputedGradient.apply(loss, sums.parts, *inputs)), terms


class _HeadGradients:
    """Accumulates the gradients of the hidden states, and of the LM head's weight and bias."""

    def __init__(self, logits: LazyLogits, wanted: list[bool]) -> None:
        self._states = logits.states
        dtype = torch.promote_types(logits.states.dtype, torch.float32)
        inputs = zip((logits.states, logits.weight, logits.bias), wanted, strict=True)
        self.parts = [
            torch.zeros_like(part, dtype=dtype) if part is not None and is_wanted else None
            for part, is_wanted in inputs
        ]

    def add(self, rows: slice, gradient: Tensor, matrix: Tensor | None) -> None:
        """Backpropagate the gradient of the LM head's output at `rows` through the head."""
        states_grad, weight_grad, bias_grad = self.parts
        if states_grad is not None:
            states_grad[rows] = gradient if matrix is None else gradient @ matrix
        if bias_grad is not None:
            bias_grad += gradient.sum(dim=0, dtype=bias_grad.dtype)
        if weight_grad is None:
            return
        if weight_grad.dtype == gradient.dtype:
            weight_grad.addmm_(gradient.T, self._states[rows])
        else:  # A sum over the whole chunk could overflow float16. A power of two is exact.
            size = 2 ** len(gradient).bit_length()
            weight_grad.add_(gradient.T @ (self._states[rows] / size), alpha=size)


def _score_chunks(
    student: LazyLogits,
    teacher: LazyLogits | None,
    labels: Tensor,
    objective: Objective,
    sums: _HeadGradients | None,
) -> Tensor:
    """Each token's `TERMS`. The gradients are added to `sums`, if it is given."""
    budget = CPU_BUDGET if labels.is_cpu else ACCELERATOR_BUDGET
    max_rows, block = (max(1, logits // student.vocabulary) for logits in budget)
    block *= torch.get_num_threads() if labels.is_cpu else 1
    chunks = -(-len(labels) // max_rows)
    size = -(-len(labels) // chunks) if chunks else 1  # Even chunks: a short one wastes a product.
    matrix = None if student.weight is None else student.weight.to(student.states.dtype)
    project = _projector(student, matrix, size)
    project_teacher = _projector(teacher, teacher.weight, size) if teacher else None

    dtype = torch.promote_types(student.states.dtype, torch.float32)
    terms = labels.new_empty(len(labels), len(TERMS), dtype=dtype)
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        raw = project(rows)
        raw_teacher = project_teacher(rows).to(raw.device) if project_teacher else raw
        for first in range(0, len(raw), block):
            part = slice(first, first + block)
            logits = student.apply_softcap(raw[part])
            target = teacher.apply_softcap(raw_teacher[part]).to(dtype) if teacher else None
            terms[rows][part], gradient = terms_and_gradient(
                logits, target, labels[rows][part], objective, with_gradient=sums is not None
            )
            if gradient is not None:
                raw[part] = student.softcap_backward(gradient, logits)
        if sums is not None:
            sums.add(rows, raw, matrix)
    return terms


def _projector(logits: LazyLogits, matrix: Tensor | None, size: int) -> Callable[[slice], Tensor]:
    """A function that applies the LM head to some rows. Each call reuses one buffer."""
    buffer = logits.states.new_empty(size, logits.vocabulary)
    matrix = None if matrix is None else matrix.to(buffer.dtype)

    def project(rows: slice) -> Tensor:
        states = logits.states[rows]
        raw = buffer[: len(states)]
        if matrix is None:
            return raw.copy_(states)
        torch.mm(states, matrix.T, out=raw)
        return raw if logits.bias is None else raw.add_(logits.bias)

    return project


class _PrecomputedGradient(torch.autograd.Function):
    """Attaches a loss to the autograd graph, with gradients that are already computed."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *_: Any) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        # In place, as the head's gradient is as large as the head.
        scaled = (None if part is None else part.mul_(factors[0]) for part in ctx.saved_tensors)
        return None, None, *scaled
