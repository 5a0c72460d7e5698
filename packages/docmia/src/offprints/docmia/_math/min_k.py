"""Min-K% and Min-K%++: baselines that look at an answer's least likely tokens."""

import math
import statistics
from collections.abc import Sequence

from torch import Tensor


def token_scores(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    r"""Each token's log-probability, and that standardised as Min-K%++ does.

    $$ z = \frac{\log p_y - \mu}{\sigma}, \quad \mu = \sum_v p_v \log p_v, \quad
    \sigma^2 = \sum_v p_v (\log p_v - \mu)^2 $$

    Args:
        logits: Shape `(tokens, vocabulary)`.
        target: The $y$, shape `(tokens,)`.
    """
    log_p = logits.detach().cpu().double().log_softmax(dim=-1).clamp(min=-1e4)
    mean = (log_p.exp() * log_p).sum(dim=-1, keepdim=True)
    # Centred and floored: for a certain or a uniform model, rounding leaves nothing or less.
    variance = (log_p.exp() * (log_p - mean).square()).sum(dim=-1, keepdim=True).clamp(min=1e-12)
    chosen = log_p.gather(-1, target.cpu()[:, None])
    return chosen[:, 0], ((chosen - mean) / variance.sqrt())[:, 0]


def min_k(scores: Sequence[float], share: float) -> float:
    """The mean of the lowest `share` of the scores. At least one score is kept."""
    count = max(1, math.floor(share * len(scores) + 1e-9))
    return statistics.fmean(sorted(scores)[:count])
