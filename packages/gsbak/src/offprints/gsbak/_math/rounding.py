"""Probabilities that are rounded to a few decimals, as APIs return them."""

import numpy as np
from scipy import special

from .goal import Array, Scores

_MOST_DECIMALS = 4


def probabilities(logits: Array, kind: Scores) -> Array:
    """The scores that `as_logits` was given."""
    return special.expit(logits) if kind == "multilabel" else np.exp(logits)


def rounding_step(logits: Array, kind: Scores) -> float:
    """The largest of 1, 0.1, ... 0.0001 of which all probabilities are multiples, or else 0."""
    if kind == "logits":
        return 0.0
    # A whole number below or above all other logits stands for a probability of 0 or 1.
    is_stand_in = (logits == logits.round()) & (logits != 0)
    seen = probabilities(logits[~is_stand_in], kind)
    for decimals in range(_MOST_DECIMALS + 1):
        if np.allclose(seen.round(decimals), seen, rtol=3e-7, atol=0):
            return 10.0**-decimals
    return 0.0


def logit_noise(logits: Array, kind: Scores, step: float) -> Array:
    r"""The standard deviation that rounding to multiples of `step` gives each logit.

    It is $\text{step} / (\sqrt{12}\, p)$ after a softmax, and $1 / (1 - p)$ times that after a
    sigmoid. So an unlikely class's logit says next to nothing.
    """
    scores = probabilities(logits, kind)
    slopes = scores * (1 - scores) if kind == "multilabel" else scores
    return step / 12**0.5 / np.maximum(slopes, step / 2)
