"""χPO's link and loss, as functions of log-ratios."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.validate import check_positive

from .parameters import check_link

Overflow = Literal["tangent", "clamp", "none"]

_PAPER_CLAMP = (-88.0, 20.0)


def chipo_loss(
    chosen_logratios: Tensor,
    rejected_logratios: Tensor,
    *,
    beta: float,
    alpha: float = 1,
    gamma: float = 1,
    overflow: Overflow = "tangent",
    reward_range: float = 10.0,
    margin_clip: float | None = None,
) -> Tensor:
    r"""The χPO loss of each pair.

    $$ -\log \sigma\big(\beta\,(\phi(u_w) - \phi(u_l))\big),
    \qquad \phi(u) = e^{\alpha u} + \gamma u $$

    Args:
        chosen_logratios: $u_w = \log \pi(y_w|x) - \log \pi_{ref}(y_w|x)$, summed over the
            answer's tokens, shape `(...)`.
        rejected_logratios: $u_l$, of the same shape.
        beta: $\beta$, the strength of the regulariser.
        alpha: $\alpha$. One is the paper's link, and zero is DPO.
        gamma: $\gamma$, the weight of the KL term.
        overflow: What becomes of $e^{t}$ for large $t = \alpha u$. `"tangent"` follows its tangent
            beyond $t = \log(1 + R / \beta)$, where no optimal policy goes. `"clamp"` holds $t$ in
            $[-88, 20]$, as the paper's experiments do. `"none"` leaves it alone.
        reward_range: $R$, the largest reward gap believed possible. Only `"tangent"` uses it.
        margin_clip: Hold the argument of $\sigma$ within plus or minus this, which is the
            $2 R_{max}$ of the paper's Algorithm 1. A clipped pair has no gradient.

    Returns:
        One loss a pair, shape `(...)`, in float32 or wider.

    Raises:
        OverflowError: If `overflow` is `"none"` and $e^{\alpha u}$ does not fit the dtype.
    """
    link = Link(beta, alpha, gamma, overflow, reward_range, margin_clip)
    return F.softplus(-link.margin(chosen_logratios, rejected_logratios))


@dataclass(frozen=True)
class Link:
    """The map from log-ratios to rewards, with the parameters of `chipo_loss`."""

    beta: float
    alpha: float = 1
    gamma: float = 1
    overflow: Overflow = "tangent"
    reward_range: float = 10.0
    margin_clip: float | None = None

    def __post_init__(self) -> None:
        check_link(beta=self.beta, alpha=self.alpha, gamma=self.gamma)
        check_positive(reward_range=self.reward_range)
        if self.margin_clip is not None:
            check_positive(margin_clip=self.margin_clip)
        if self.overflow not in get_args(Overflow):
            raise InputError(f'`overflow` is {self.overflow!r}. Use "tangent", "clamp" or "none".')

    @property
    def knee(self) -> float:
        """The value of αu above which the link is no longer exponential."""
        if self.overflow == "tangent":
            return math.log1p(self.reward_range / self.beta)
        return _PAPER_CLAMP[1] if self.overflow == "clamp" else math.inf

    def reward(self, logratios: Tensor) -> Tensor:
        """β(φ(u) − φ(0)): the implicit reward, which is zero at the reference."""
        logratios = _widen(logratios)
        return self.beta * (self._power(logratios) - 1 + self.gamma * logratios)

    def margin(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """β(φ(u_w) − φ(u_l)), clipped if that was asked for."""
        if chosen.shape != rejected.shape:
            raise InputError(
                f"The log-ratios have shapes {tuple(chosen.shape)} and {tuple(rejected.shape)}, "
                "but each pair needs one of each. Sum them over the answers' tokens."
            )
        chosen, rejected = _widen(chosen), _widen(rejected)
        # Like terms first: a float32 step at e^20 is 32, which would swallow γu.
        powers = self._power(chosen) - self._power(rejected)
        margin = self.beta * (powers + self.gamma * (chosen - rejected))
        if self.margin_clip is None:
            return margin
        return margin.clamp(-self.margin_clip, self.margin_clip)

    def _power(self, logratios: Tensor) -> Tensor:
        exponent = self.alpha * logratios
        if self.overflow == "clamp":
            return exponent.clamp(*_PAPER_CLAMP).exp()
        if self.overflow == "tangent":
            # Below the knee the bracket is 1, and at it the slope is counted exactly once.
            held = exponent.clamp(max=self.knee)
            return held.exp() * (1 + (exponent - held))
        power = exponent.exp()
        if power.isinf().any():
            raise OverflowError(
                f"exp({exponent.max().item():.4g}) overflows {power.dtype}: the policy has moved "
                'far from its reference. Use overflow="tangent", or a lower learning rate.'
            )
        return power


def _widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
