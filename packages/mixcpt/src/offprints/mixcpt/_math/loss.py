"""Logit swap self-distillation, written as the formula. The trainer uses `chunked.py`."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import at_least_float32
from offprints.shared.validate import check_choice, check_float

IGNORED = -100  # The label of a position that is not trained on.
Direction = Literal["reverse", "forward"]


@dataclass(frozen=True)
class Objective:
    """The parameters of `mixcpt_loss`, checked."""

    alpha: float = 0.5
    kl_direction: Direction = "reverse"
    temperature: float = 1.0
    swap: bool = True

    def __post_init__(self) -> None:
        check_float("alpha", self.alpha, least=0, most=1)
        check_choice("kl_direction", self.kl_direction, Direction)
        check_float("temperature", self.temperature, above=0)


def mixcpt_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    *,
    alpha: float = 0.5,
    kl_direction: Direction = "reverse",
    temperature: float = 1.0,
    swap: bool = True,
) -> Tensor:
    r"""Next-token prediction, held close to a teacher that has been told the right answer.

    $$ L = -\alpha \log p_y + (1 - \alpha)\, \mathrm{KL}(p \,\|\, q) $$

    $p$ is the student's distribution and $y$ the true token. $q$ is the teacher's distribution
    after the logit of its best guess has been exchanged with that of $y$.

    Args:
        student_logits: Shape `(tokens, vocabulary)`, already shifted: row `i` predicts `labels[i]`.
        teacher_logits: The same shape. They are not changed, and get no gradient.
        labels: The $y$, shape `(tokens,)`. Those of -100 are left out.
        alpha: $\alpha$. One is plain training, and zero is distillation alone.
        kl_direction: `"reverse"` is $\mathrm{KL}(p \| q)$, and `"forward"` $\mathrm{KL}(q \| p)$.
        temperature: Divides both models' logits in the divergence, which is then multiplied by its
            square, so that the gradient keeps its size.
        swap: With False, $q$ is the teacher as it is: ordinary self-distillation.

    Returns:
        The mean over the labelled tokens, in float32 or wider. It is zero if there are none.
    """
    Objective(alpha, kl_direction, temperature, swap)  # Checks them.
    _check_shapes(student_logits, teacher_logits, labels)
    kept = labels != IGNORED
    student, labels = at_least_float32(student_logits[kept]), labels[kept].long()

    loss = student[:0].sum()
    if alpha > 0:  # A term of weight 0 is skipped, as it may be infinite.
        loss = loss + alpha * torch.nn.functional.cross_entropy(student, labels, reduction="sum")
    if alpha < 1:
        teacher = teacher_logits.detach()[kept].to(student.dtype)
        log_p = (student / temperature).log_softmax(dim=-1)
        log_q = ((swap_logits(teacher, labels) if swap else teacher) / temperature).log_softmax(
            dim=-1
        )
        pair = (log_p, log_q) if kl_direction == "reverse" else (log_q, log_p)
        loss = loss + (1 - alpha) * temperature**2 * _divergence(*pair).sum()
    return loss / max(len(labels), 1)


def swap_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """A copy of the logits, with each row's largest exchanged with its label's."""
    indices = torch.stack([logits.argmax(dim=-1), labels], dim=-1)
    return logits.scatter(-1, indices, logits.gather(-1, indices.flip(-1)))


def _divergence(log_a: Tensor, log_b: Tensor) -> Tensor:
    # A token that is ruled out by a logit of -inf adds nothing, though 0 * inf is NaN.
    return (log_a.exp() * (log_a - log_b).masked_fill(log_a.isneginf(), 0)).sum(dim=-1)


def _check_shapes(student: Tensor, teacher: Tensor, labels: Tensor) -> None:
    given = {"student_logits": student, "teacher_logits": teacher, "labels": labels}
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise InputError(f"`{name}` is a {type(value).__name__}. Pass a tensor.")
    if student.ndim != 2 or labels.shape != student.shape[:1]:
        raise InputError(
            f"The logits have shape {tuple(student.shape)} and the labels {tuple(labels.shape)}, "
            "not (tokens, vocabulary) and (tokens,). For a model's output, pass "
            "`logits[:, :-1].flatten(0, 1)` and `labels[:, 1:].flatten()`."
        )
    if teacher.shape != student.shape:
        raise InputError(
            f"The teacher's logits have shape {tuple(teacher.shape)} and the student's "
            f"{tuple(student.shape)}. Run both on the same tokens, with the same vocabulary."
        )
    if labels.is_floating_point():
        raise InputError(f"`labels` is {labels.dtype}. Pass token ids, as integers.")
    wrong = labels[(labels != IGNORED) & ((labels < 0) | (labels >= student.shape[1]))]
    if len(wrong):
        raise InputError(
            f"`labels` holds {wrong[0].item()}, but there are {student.shape[1]} tokens in the "
            "vocabulary. Use -100 for a position that has no label."
        )
