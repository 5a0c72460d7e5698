"""Five preference losses on weighted scores. Sequences come chosen first, then rejected."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from offprints.shared.trainer.losses import logistic

LossType = Literal["sigmoid", "ipo", "orpo", "rdpo", "simpo"]
REFERENCE_FREE = ("orpo", "simpo")


@dataclass(frozen=True)
class Objective:
    r"""A loss of the scores $S = \sum_t \lambda_t (\log \pi - \log \pi_{ref})$ and the lengths $n$.

    The reference-free losses have $S = \sum_t \lambda_t \log \pi$. With $m = S / n$:

        sigmoid   −log σ(β (S_w − S_l))
        rdpo      −log σ(β (S_w − S_l) + a (n_w − n_l))
        simpo     −log σ(β (m_w − m_l) − γ)
        ipo       (m_w − m_l − 1 / 2β)²
        orpo      NLL_w − β log σ(o_w − o_l),  where o = m − log(1 − eᵐ)
    """

    loss_type: LossType
    beta: float
    label_smoothing: float = 0.0
    length_penalty: float = 0.01
    simpo_gamma: float = 0.5

    def __call__(self, scores: Tensor, lengths: Tensor, nll: Tensor | float = 0.0) -> Tensor:
        """One loss a pair, shape `(B,)`.

        Args:
            scores: The S, shape `(2B,)`.
            lengths: The n: counts of tokens, not sums of weights.
            nll: For ORPO, the chosen answers' unweighted NLL a token: each one's, or their mean.
        """
        means = _per_token(scores, lengths)
        match self.loss_type:
            case "sigmoid":
                return logistic(self.beta * _chosen_minus_rejected(scores), self.label_smoothing)
            case "rdpo":
                penalty = self.length_penalty * _chosen_minus_rejected(lengths.to(scores.dtype))
                return logistic(
                    self.beta * _chosen_minus_rejected(scores) + penalty, self.label_smoothing
                )
            case "simpo":
                return logistic(
                    self.beta * _chosen_minus_rejected(means) - self.simpo_gamma,
                    self.label_smoothing,
                )
            case "ipo":
                return (_chosen_minus_rejected(means) - 1 / (2 * self.beta)) ** 2
            case "orpo":
                contrast = F.softplus(-_chosen_minus_rejected(_log_odds(means)))
                return nll + self.beta * contrast


def _chosen_minus_rejected(values: Tensor) -> Tensor:
    chosen, rejected = values.chunk(2)
    return chosen - rejected


def _per_token(sums: Tensor, lengths: Tensor) -> Tensor:
    return sums / lengths.clamp(min=1)


def _log_odds(logps: Tensor) -> Tensor:
    # The odds of a certain answer are infinite.
    logps = logps.clamp(max=-torch.finfo(logps.dtype).eps)
    return logps - torch.log(-torch.expm1(logps))
