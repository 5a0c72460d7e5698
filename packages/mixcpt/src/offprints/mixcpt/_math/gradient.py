"""The loss of each token and its gradient, in closed form and in one pass over the logits."""

import torch
from torch import Tensor

from .loss import Objective, swap_logits

# The values computed for each token. The last three need a teacher, and are zero without one.
TERMS = ("ntp_loss", "entropy", "mean_token_accuracy", "lssd_loss", "teacher_kl", "swapped")


def token_losses(terms: Tensor, objective: Objective) -> Tensor:
    """Each token's loss, α × next-token loss + (1 − α) × distillation, from its `TERMS`."""
    prediction = terms[:, TERMS.index("ntp_loss")]
    distillation = terms[:, TERMS.index("lssd_loss")]
    return objective.alpha * prediction + (1 - objective.alpha) * distillation


def terms_and_gradient(
    student: Tensor,
    teacher: Tensor | None,
    labels: Tensor,
    objective: Objective,
    weight: float = 1.0,
    *,
    with_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    r"""Score some tokens, and differentiate their summed loss by the student's logits.

    $$ \alpha\,(p - e_y) + (1 - \alpha)\, p \odot (\log p - \log q - \mathrm{KL}(p \| q)) $$

    In the forward direction, the factor of $1 - \alpha$ is $p - q$.

    Args:
        student: Logits, shape `(n, vocabulary)`, in float32 or wider.
        teacher: The same of the teacher, before the swap. Without it, the loss is next-token.
        labels: Shape `(n,)`, none of them ignored.
        objective: The parameters of the loss.
        weight: The factor of the gradient, if there is a teacher.
        with_gradient: Whether the gradient is wanted.

    Returns:
        The `TERMS`, shape `(n, 6)`, and the gradient, shape `(n, vocabulary)`.
    """
    log_p = student.log_softmax(dim=-1)
    p = log_p.exp()
    log_p_y = _at_labels(log_p, labels)
    columns = [-log_p_y, -_expectation(p, log_p), log_p_y == log_p.amax(dim=-1)]

    if teacher is None:
        teacher_columns, kl_gradient = [torch.zeros_like(log_p_y)] * 3, None
    else:
        teacher_columns, kl_gradient = _distil(
            log_p, p, teacher, labels, objective, with_gradient=with_gradient
        )
    terms = torch.stack([column.to(p.dtype) for column in columns + teacher_columns], dim=-1)
    if not with_gradient:
        return terms, None

    alpha = objective.alpha
    p.scatter_(-1, labels[:, None], log_p_y.expm1()[:, None])  # Now p - e_y.
    if kl_gradient is None:
        return terms, p
    kl_gradient.mul_(weight * (1 - alpha) * objective.temperature)
    return terms, kl_gradient.add_(p, alpha=weight * alpha) if alpha else kl_gradient


def _distil(
    log_p: Tensor,
    p: Tensor,
    teacher: Tensor,
    labels: Tensor,
    objective: Objective,
    *,
    with_gradient: bool,
) -> tuple[list[Tensor], Tensor | None]:
    """The last three `TERMS`, and the divergence's gradient by the tempered logits."""
    log_q = teacher.log_softmax(dim=-1)
    log_ratio = _log_ratio(log_p, log_q)
    teacher_kl = _expectation(p, log_ratio)
    is_swapped = torch.zeros_like(teacher_kl)

    if (temperature := objective.temperature) != 1:
        log_p, log_q = ((part / temperature).log_softmax(dim=-1) for part in (log_p, log_q))
        p = log_p.exp()
    if objective.swap:  # A swap permutes the logits, so they need no second softmax.
        is_swapped = _at_labels(log_q, labels) < log_q.amax(dim=-1)
        log_q = swap_logits(log_q, labels)
    if is_changed := objective.swap or temperature != 1:
        log_ratio = _log_ratio(log_p, log_q, out=log_ratio)

    if objective.kl_direction == "reverse":
        divergence = _expectation(p, log_ratio) if is_changed else teacher_kl
        kl_gradient = log_ratio.sub_(divergence[:, None]).mul_(p) if with_gradient else None
    else:
        q = log_q.exp_()
        divergence = -_expectation(q, log_ratio)
        kl_gradient = torch.sub(p, q, out=q) if with_gradient else None
    return [temperature**2 * divergence, teacher_kl, is_swapped], kl_gradient


def _log_ratio(log_p: Tensor, log_q: Tensor, out: Tensor | None = None) -> Tensor:
    """log p − log q, which is finite even where a logit of -inf has ruled a token out."""
    return torch.sub(log_p, log_q, out=out).nan_to_num_(nan=0.0)


def _expectation(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).nansum(dim=-1)


def _at_labels(table: Tensor, labels: Tensor) -> Tensor:
    return table.gather(-1, labels[:, None])[:, 0]
