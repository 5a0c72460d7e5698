"""The loss from both models' last hidden states, with only a chunk of the logits at any time.

The gradient is formed while a chunk's logits exist, so the backward pass has nothing to recompute:
the student's LM head costs three matrix products and the teacher's one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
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
    student: LazyLogits,
    teacher: LazyLogits | None,
    labels: Tensor,
    objective: Objective,
    weight: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The summed loss, which can be differentiated once, and each token's `TERMS`.

    The teacher may have logits for the last tokens only. Those get `weight` times the objective,
    and the tokens before them the next-token loss.
    """
    first_taught = len(labels) - (len(teacher.states) if teacher else 0)
    inputs = student.states, student.weight, student.bias
    wanted = [part is not None and part.requires_grad for part in inputs]
    sums = _HeadGradients(student, wanted) if torch.is_grad_enabled() and any(wanted) else None
    with torch.no_grad(), torch.autocast(labels.device.type, enabled=False):
        terms = _score_chunks(student, teacher, labels, objective, weight, sums)
        loss = terms[:first_taught, TERMS.index("ntp_loss")].sum()
        loss += weight * token_losses(terms[first_taught:], objective).sum()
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
    weight: float,
    sums: _HeadGradients | None,
) -> Tensor:
    """Each token's `TERMS`. The gradients are added to `sums`, if it is given."""
    budget = CPU_BUDGET if labels.is_cpu else ACCELERATOR_BUDGET
    max_rows, block = (max(1, logits // student.vocabulary) for logits in budget)
    block *= torch.get_num_threads() if labels.is_cpu else 1
    first_taught = len(labels) - (len(teacher.states) if teacher else 0)
    chunks = _chunks(0, first_taught, max_rows) + _chunks(first_taught, len(labels), max_rows)
    size = max((rows.stop - rows.start for rows in chunks), default=1)
    matrix = None if student.weight is None else student.weight.to(student.states.dtype)
    project = _projector(student, matrix, size)
    project_teacher = _projector(teacher, teacher.weight, size) if teacher else None

    dtype = torch.promote_types(student.states.dtype, torch.float32)
    terms = labels.new_empty(len(labels), len(TERMS), dtype=dtype)
    for rows in chunks:
        raw, raw_teacher = project(rows), None
        if project_teacher and rows.start >= first_taught:
            taught = slice(rows.start - first_taught, rows.stop - first_taught)
            raw_teacher = project_teacher(taught).to(raw.device)
        for first in range(0, len(raw), block):
            part, target = slice(first, first + block), None
            logits = student.apply_softcap(raw[part])
            if teacher and raw_teacher is not None:
                target = teacher.apply_softcap(raw_teacher[part]).to(dtype)
            terms[rows][part], gradient = terms_and_gradient(
                logits, target, labels[rows][part], objective, weight, with_gradient=bool(sums)
            )
            if gradient is not None:
                raw[part] = student.softcap_backward(gradient, logits)
        if sums is not None:
            sums.add(rows, raw, matrix)
    return terms


def _chunks(start: int, stop: int, most: int) -> list[slice]:
    """Slices of at most `most` rows. They are even, as a short one wastes a matrix product."""
    count = -(-(stop - start) // most)
    edges = [start + (stop - start) * index // count for index in range(count)]
    return [slice(*pair) for pair in pairwise([*edges, stop])]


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
