"""The loss of each token and its gradient, in closed form and in one pass over the logits."""

import torch
from torch import Tensor

from ._loss import Objective, swapped

# What is known about each token. The last three need a teacher, and are zero without one.
TERMS = ("ntp_loss", "entropy", "mean_token_accuracy", "lssd_loss", "teacher_kl", "swapped")


def weigh(terms: Tensor, objective: Objective) -> Tensor:
    """The loss of each row of `TERMS`."""
    prediction = terms[:, TERMS.index("ntp_loss")]
    distillation = terms[:, TERMS.index("lssd_loss")]
    return objective.alpha * prediction + (1 - objective.alpha) * distillation


def terms_and_gradient(
    student: Tensor, teacher: Tensor | None, labels: Tensor, objective: Objective, *, derive: bool
) -> tuple[Tensor, Tensor | None]:
    r"""Score some tokens, and differentiate their summed loss by the student's logits.

    $$ \alpha\,(p - e_y) + (1 - \alpha)\, p \odot (\log p - \log q - \mathrm{KL}(p \| q)) $$

    In the forward direction, the factor of $1 - \alpha$ is $p - q$.

    Args:
        student: Logits, shape `(n, vocabulary)`, in float32 or wider.
        teacher: The same of the teacher, before the swap. None if α is one.
        labels: Shape `(n,)`, none of them ignored.
        objective: The parameters of the loss.
        derive: Whether the gradient is wanted.

    Returns:
        The `TERMS`, shape `(n, 6)`, and the gradient, shape `(n, vocabulary)`.
    """
    log_p = student.log_softmax(dim=-1)
    p = log_p.exp()
    log_p_y = _at(log_p, labels)
    columns = [-log_p_y, -_expect(p, log_p), log_p_y == log_p.amax(dim=-1)]

    if teacher is None:
        more, pull = [torch.zeros_like(log_p_y)] * 3, None
    else:
        more, pull = _distil(log_p, p, teacher, labels, objective, derive=derive)
    terms = torch.stack([column.to(p.dtype) for column in columns + more], dim=-1)
    if not derive:
        return terms, None

    alpha = objective.alpha
    p.scatter_(-1, labels[:, None], log_p_y.expm1()[:, None])  # Now p - e_y.
    if pull is None:
        return terms, p
    return terms, pull.mul_((1 - alpha) * objective.temperature).add_(p, alpha=alpha)


def _distil(
    log_p: Tensor, p: Tensor, teacher: Tensor, labels: Tensor, objective: Objective, *, derive: bool
) -> tuple[list[Tensor], Tensor | None]:
    """The last three `TERMS`, and the divergence's gradient by the tempered logits."""
    log_q = teacher.log_softmax(dim=-1)
    gap = _gap(log_p, log_q)
    drift = _expect(p, gap)
    is_wrong = _at(log_q, labels) < log_q.amax(dim=-1)

    if (temperature := objective.temperature) != 1:
        log_p, log_q = ((part / temperature).log_softmax(dim=-1) for part in (log_p, log_q))
        p = log_p.exp()
    if objective.swap:  # A permutation, so the normaliser stands.
        log_q = swapped(log_q, labels)
    gap = _gap(log_p, log_q, out=gap)

    if objective.kl_direction == "reverse":
        divergence = _expect(p, gap)
        pull = gap.sub_(divergence[:, None]).mul_(p) if derive else None
    else:
        q = log_q.exp_()
        divergence = -_expect(q, gap)
        pull = q.neg_().add_(p) if derive else None
    return [temperature**2 * divergence, drift, is_wrong & objective.swap], pull


def _gap(log_p: Tensor, log_q: Tensor, out: Tensor | None = None) -> Tensor:
    """log p − log q, which is finite even where a logit of -inf has ruled a token out."""
    return torch.sub(log_p, log_q, out=out).nan_to_num_(nan=0.0)


def _expect(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).nansum(dim=-1)


def _at(table: Tensor, labels: Tensor) -> Tensor:
    return table.gather(-1, labels[:, None])[:, 0]
