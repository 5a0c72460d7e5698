"""Success rates from a judge's verdicts."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

Verdict = Literal["first", "second", "tie"] | None
# Given a quality and pairs of texts, it says which text of each pair has more of it.
Judge = Callable[[str, list[tuple[str, str]]], Sequence[Verdict]]

_FIRST_WINS = {"first": 1.0, "second": 0.0, "tie": 0.5, None: math.nan}


def wins(as_first: Sequence[Verdict], as_second: Sequence[Verdict]) -> np.ndarray:
    """How far each output beat its control, from 0 to 1, when shown first and when shown second.

    An abstention in either order gives NaN, as the other alone would carry the judge's bias.
    """
    first, second = (
        np.array([_FIRST_WINS[verdict] for verdict in side]) for side in (as_first, as_second)
    )
    return (first + 1 - second) / 2


def judged_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, ignoring NaN (abstentions). It is NaN if all are."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def resampled_rates(successes: np.ndarray, *, seed: int, draws: int = 1000) -> np.ndarray:
    """The mean of the pairs' rates in each bootstrap resample of the prompts.

    Args:
        successes: Shape `(pairs, prompts)`. Pairs share prompts and outputs, so it is prompts that
            are resampled. The same seed draws the same prompts, for a paired comparison.
        seed: For the draws.
        draws: How many.
    """
    count = successes.shape[1]
    picks = np.random.default_rng(seed).integers(count, size=(draws, count))
    return judged_mean(judged_mean(successes[:, picks]).T)
