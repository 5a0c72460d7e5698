"""Check that a saved search is this model's. A black box shows that only by its answers."""

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .._adapters.black_box import Querying
from .._math.goal import Array, as_logits
from .query_counter import QueryCounter
from .result import SearchState


class OtherModelError(InputError):
    """The model no longer gives the answers that a saved search holds."""


def check_same_model(counter: QueryCounter) -> Querying[None]:
    """Query the unchanged image and the best change again. These queries are not counted."""
    state, problem, image = counter.state, counter.problem, counter.image
    stored = state.arrays["source"]
    rounding = max(1e-3, 4 * torch.finfo(image.dtype).eps) * max(1, np.abs(stored).max())
    lowest, highest = min(stored.min(), SearchState.lowest), max(stored.max(), SearchState.highest)
    now = yield from _logits(counter, image, lowest, highest)
    is_same = now.shape == stored.shape and np.abs(now - stored).max() <= max(
        rounding, problem.margin
    )
    if is_same and (best := state.images.get("best")) is not None:
        # The search ends right at the edge where a rounded score flips, so look just past it too.
        for point in (best, image.lerp(best, 1.002).clamp(0, 1)):
            if is_same := counter.goal.is_met((yield from _logits(counter, point))):
                break
    if not is_same:
        raise OtherModelError(
            "`resume` comes from another model: this one does not repeat its answers. Leave "
            "`resume` out, to search again."
        )


def _logits(
    counter: QueryCounter, point: Tensor, lowest: float = -1e30, highest: float = 1e30
) -> Querying[Array]:
    """The logits at a point, with finite stand-ins for infinity."""
    logits = as_logits((yield point[None]), counter.problem.scores)[0]
    return np.nan_to_num(logits, nan=np.nan, neginf=lowest, posinf=highest)
