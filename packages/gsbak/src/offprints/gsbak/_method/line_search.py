"""Line searches for the decision boundary. "Inside" is the side on which the goal is met."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._adapters.black_box import Querying
from .._math.bases import round_to_8_bits
from .._math.goal import Array
from .query_counter import QueryCounter, StopError

Curve = Callable[[float], Tensor]
CurvePoint = tuple[float, Array]  # A position on a curve, and the logits there.


def bisect(
    counter: QueryCounter, curve: Curve, inside: CurvePoint, outside: float, tolerance: float
) -> Querying[CurvePoint]:
    """Halve until the ends are within `tolerance` in pixels, and give the adversarial end."""
    ends = [curve(outside), curve(inside[0])]
    for _ in range(100):
        if float((ends[0] - ends[1]).norm()) < tolerance:
            break
        middle = (inside[0] + outside) / 2
        point = curve(middle)
        if any(torch.equal(point, end) for end in ends):  # No float lies between the ends.
            break
        logits = yield from counter.query_one(point)
        if counter.goal.is_met(logits):
            inside, ends[1] = (middle, logits), point
        else:
            outside, ends[0] = middle, point
    return inside


def secant(
    counter: QueryCounter,
    ray: Curve,
    start: CurvePoint,
    *,
    slope: float,
    tolerance: float,
    tries: int,
) -> Querying[CurvePoint | None]:
    """Find an adversarial position near the boundary, by the secant method.

    Args:
        counter: Takes the queries.
        ray: Maps a position to an image, and 0 to the source image.
        start: A positive position whose logits are known.
        slope: A guess at the gap's derivative there.
        tolerance: As a share of the position.
        tries: The most queries to spend. If none of them is adversarial, the result is None.
    """
    (position, logits), outside, inside = start, 0.0, None
    gap = float(counter.goal.gap(logits))
    for attempt in range(tries + 1):
        if gap > 0:
            inside = position, logits
        else:
            outside = position
        root = position - gap / slope if slope > 0 else math.nan
        if attempt == tries or (inside and inside[0] - max(root, outside) <= tolerance * position):
            break
        guess = root + tolerance * position / 2  # A little too far, so that it is adversarial.
        if not outside < guess < (inside[0] if inside else 1.5 * position):
            guess = (outside + inside[0]) / 2 if inside else 1.5 * position
        logits = yield from counter.query_one(ray(guess))
        moved, previous = guess - position, gap
        position, gap = guess, float(counter.goal.gap(logits))
        if not moved:
            break
        slope = (gap - previous) / moved
    return inside


def add_noise(counter: QueryCounter, draw: Callable[[], Tensor]) -> Querying[tuple[Tensor, Array]]:
    """The paper's baseline start: more and more noise, until the goal is met."""
    for level in range(1, 101):
        point = counter.source + 0.03 * level * draw()
        logits = yield from counter.query_one(point)
        if counter.goal.is_met(logits):
            return point, logits
    raise StopError("flat")


def white_noise(counter: QueryCounter) -> Tensor:
    """Standard normal noise of the image's shape."""
    return torch.from_numpy(counter.random().standard_normal(counter.source.shape)).to(
        counter.source
    )


def search_8_bit_image(counter: QueryCounter) -> Querying[None]:
    """Look for an adversarial 8-bit image on the ray through the nearest adversarial query.

    Rounding wipes out a change below half a level, so the ray may have to be followed far.
    """
    change = counter.state.images["nearest"] - counter.source
    outside, inside = 0.0, math.inf
    scale = max(1.0, 0.51 / 255 / float(change.abs().max()))
    for attempt in range(10):
        logits = yield from counter.query_one(round_to_8_bits(counter.source + scale * change))
        outside, inside = (outside, scale) if counter.goal.is_met(logits) else (scale, inside)
        if inside - outside < 0.003 * scale:
            break
        reach = 1 + 0.04 * 2**attempt
        scale = float(np.clip((outside + inside) / 2, scale / reach, scale * reach))
