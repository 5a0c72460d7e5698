"""The log-odds of an answer, on which scale a model is compared with its shadow models."""

import math
import statistics
from collections.abc import Sequence

_NEAREST_TO_ZERO = -1e-7  # Logits in float32 cannot tell a probability from 1 any better.


def mean_log_odds(log_probabilities: Sequence[float]) -> float:
    r"""The mean of $\log \frac{p}{1 - p}$ over an answer's tokens.

    Unlike the loss, it still tells 0.99 from 0.9999, which is what training does to an easy answer.
    """
    capped = (min(log_p, _NEAREST_TO_ZERO) for log_p in log_probabilities)
    return statistics.fmean(log_p - math.log(-math.expm1(log_p)) for log_p in capped)
