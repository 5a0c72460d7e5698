"""The loss from both models' last hidden states, with only a chunk of the logits at any time.

The gradient is formed while a chunk's logits exist, so the backward pass has nothing to recompute:
the student's head costs three products and the teacher's one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._gradient import TERMS, terms_and_gradient, weigh
from ._loss import Objective

# How many logits one matrix product makes, and how many of them are scored at once. On a CPU the
# second is for each thread: what stays in its cache through all the passes over it.
CPU_BUDGET, ACCELERATOR_BUDGET = (2**25, 2**18), (2**27, 2**25)


@dataclass(frozen=True)
class Logits:
    """Logits that are yet to be made: `scale * (states @ weight.T + bias)`, softly capped.

    Attributes:
        states: Shape `(tokens, width)`. Without a `weight`, they are the logits themselves.
    """

    states: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.states.shape[1] if self.weight is None else self.weight.shape[0]

    def squash(self, raw: Tensor) -> Tensor:
        """What the model makes of its head's output, in float32 or wider."""
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh_().mul_(self.cap)

    def unsquash(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """Carry a gradient from the logits back to the head's output, in place."""
        if self.cap is not None:
            gradient.mul_(1 - (logits / self.cap).square_())
        return gradient if self.scale == 1 else gradient.mul_(self.scale)


def chunked_loss(
    student: Logits, teacher: Logits | None, labels: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """The summed loss, which can be differentiated once, and each token's `TERMS`."""
    inputs = student.states, student.weight, student.bias
    wanted = [part is not None and part.requires_grad for part in inputs]
    sums = _Gradients(student, wanted) if torch.is_grad_enabled() and any(wanted) else None
    with torch.no_grad(), torch.autocast(labels.device.type, enabled=False):
        terms = _sweep(student, teacher, labels, objective, sums)
        loss = weigh(terms, objective).sum()
    return (loss if sums is None else _WithGradient.apply(loss, sums.parts, *inputs)), terms


class _Gradients:
    """Gathers the gradients of the states, the weight and the bias, chunk by chunk."""

    def __init__(self, logits: Logits, wanted: list[bool]) -> None:
        self._states = logits.states
        wide = torch.promote_types(logits.states.dtype, torch.float32)
        inputs = zip((logits.states, logits.weight, logits.bias), wanted, strict=True)
        self.parts = [
            torch.zeros_like(part, dtype=wide) if part is not None and is_wanted else None
            for part, is_wanted in inputs
        ]

    def add(self, rows: slice, gradient: Tensor, matrix: Tensor | None) -> None:
        """Take in the gradient of the head's output at some rows."""
        by_states, by_weight, by_bias = self.parts
        if by_states is not None:
            by_states[rows] = gradient if matrix is None else gradient @ matrix
        if by_bias is not None:
            by_bias += gradient.sum(dim=0, dtype=by_bias.dtype)
        if by_weight is None:
            return
        if by_weight.dtype == gradient.dtype:
            by_weight.addmm_(gradient.T, self._states[rows])
        else:  # A sum over the whole chunk could overflow float16. A power of two is exact.
            size = 2 ** len(gradient).bit_length()
            by_weight.add_(gradient.T @ (self._states[rows] / size), alpha=size)


def _sweep(
    student: Logits,
    teacher: Logits | None,
    labels: Tensor,
    objective: Objective,
    sums: _Gradients | None,
) -> Tensor:
    budget = CPU_BUDGET if labels.is_cpu else ACCELERATOR_BUDGET
    most, block = (max(1, logits // student.vocabulary) for logits in budget)
    block *= torch.get_num_threads() if labels.is_cpu else 1
    chunks = -(-len(labels) // most)
    size = -(-len(labels) // chunks) if chunks else 1  # Even chunks: a short one wastes a product.
    matrix = None if student.weight is None else student.weight.to(student.states.dtype)
    project = _projector(student, matrix, size)
    project_teacher = _projector(teacher, teacher.weight, size) if teacher else None

    wide = torch.promote_types(student.states.dtype, torch.float32)
    terms = labels.new_empty(len(labels), len(TERMS), dtype=wide)
    for start in range(0, len(labels), size):
        rows = slice(start, start + size)
        raw = project(rows)
        raw_teacher = project_teacher(rows).to(raw.device) if project_teacher else raw
        for first in range(0, len(raw), block):
            part = slice(first, first + block)
            logits = student.squash(raw[part])
            target = teacher.squash(raw_teacher[part]).to(wide) if teacher else None
            terms[rows][part], gradient = terms_and_gradient(
                logits, target, labels[rows][part], objective, derive=sums is not None
            )
            if gradient is not None:
                raw[part] = student.unsquash(gradient, logits)
        if sums is not None:
            sums.add(rows, raw, matrix)
    return terms


def _projector(logits: Logits, matrix: Tensor | None, size: int) -> Callable[[slice], Tensor]:
    """Gives the head's output at some rows, always in the same memory."""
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


class _WithGradient(torch.autograd.Function):
    """Ties a loss to the tensors that it came from, given its gradient by each."""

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
