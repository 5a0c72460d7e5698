"""Ask the model again before a result is reported.

A search keeps the nearest of thousands of queries, which is also the one most likely to owe its
success to luck: to the rounding errors of its batch, or to a model that is random.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._adapters.black_box import Querying
from .._math.bases import round_to_8_bits
from .config import Problem
from .query_counter import QueryCounter
from .result import Result

CONFIRMING_QUERIES = 4  # Kept back from the budget.
_GROWTH = 1.01, 1.1, 1.1, 1.1  # Of the change, after each query that fails.


def confirm(result: Result, image: Tensor, problem: Problem, budget: int) -> Querying[Result]:
    """Repeat the best query. If it fails, try a larger change, which must then succeed twice."""
    state = result._state
    count = min(CONFIRMING_QUERIES, budget - state.queries)
    if not (result.success and count) or result.status == "already":
        return result
    counter, growth = QueryCounter(image, problem, state, budget), iter(_GROWTH)
    point, successes, latest = state.images["best"], 1, state.arrays["best"]
    for _ in range(count):
        logits = counter.goal.with_margin((yield from counter.query_one(point)), -problem.margin)
        if counter.goal.is_met(logits):
            successes, latest = successes + 1, logits
        elif not np.isnan(logits[0]):
            point, successes = image.lerp(point, next(growth)).clamp(0, 1), 0
            point = _round_at_random(point, state.queries) if problem.eight_bit else point
    if successes < 2:
        state.history.clear()
        del state.images["best"], state.arrays["best"]
        return replace(result, status="unconfirmed")
    if not point.equal(state.images["best"]):
        norm = float((point - counter.source).norm())
        state.history = [entry for entry in state.history if entry[1] > norm]
        state.history.append((state.queries, norm))
        state.images["best"], state.arrays["best"] = point, latest
    return result


def _round_at_random(image: Tensor, seed: int) -> Tensor:
    """Round to 8 bits without bias. To the nearest level, a change of a few would not grow."""
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
    noise *= 0.99 / 255  # Under half a level, so that a pixel that is on one stays there.
    return round_to_8_bits((image + noise.to(image)).clamp(0, 1))
