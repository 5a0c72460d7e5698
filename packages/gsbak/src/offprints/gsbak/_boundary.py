"""Searches for the boundary along a curve."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ._goal import Array
from ._ledger import Asking, Ledger, StopError, to_grid

Curve = Callable[[float], Tensor]
Found = tuple[float, Array]  # A place on a curve, and the logits there.


def bisect(
    ledger: Ledger, curve: Curve, inside: Found, outside: float, tolerance: float
) -> Asking[Found]:
    """Halve until the ends are within `tolerance` in pixels, and give the adversarial end."""
    ends = [curve(outside), curve(inside[0])]
    for _ in range(100):
        if float((ends[0] - ends[1]).norm()) < tolerance:
            break
        middle = (inside[0] + outside) / 2
        point = curve(middle)
        if any(torch.equal(point, end) for end in ends):  # The floats have run out.
            break
        logits = yield from ledger.ask_one(point)
        if ledger.goal.met(logits):
            inside, ends[1] = (middle, logits), point
        else:
            outside, ends[0] = middle, point
    return inside


def secant(
    ledger: Ledger, ray: Curve, start: Found, *, slope: float, tolerance: float, tries: int
) -> Asking[Found | None]:
    """Find an adversarial place within about `tolerance` of the boundary, by the goal's gap.

    Args:
        ledger: Takes the queries.
        ray: It leaves the source at 0.
        start: A positive place whose logits are known.
        slope: A guess at the gap's derivative there.
        tolerance: As a share of the place.
        tries: The most queries to spend. If none of them is adversarial, the result is None.
    """
    (place, logits), outside, inside = start, 0.0, None
    gap = float(ledger.goal.gap(logits))
    for attempt in range(tries + 1):
        if gap > 0:
            inside = place, logits
        else:
            outside = place
        root = place - gap / slope if slope > 0 else math.nan
        if attempt == tries or (inside and inside[0] - max(root, outside) <= tolerance * place):
            break
        guess = root + tolerance * place / 2  # A little too far, so that it is adversarial.
        if not outside < guess < (inside[0] if inside else 1.5 * place):
            guess = (outside + inside[0]) / 2 if inside else 1.5 * place
        logits = yield from ledger.ask_one(ray(guess))
        moved, previous, place, gap = guess - place, gap, guess, float(ledger.goal.gap(logits))
        if not moved:
            break
        slope = (gap - previous) / moved
    return inside


def add_noise(ledger: Ledger, draw: Callable[[], Tensor]) -> Asking[tuple[Tensor, Array]]:
    """The paper's baseline start: more and more noise, until the goal is met."""
    for level in range(1, 101):
        point = ledger.source + 0.03 * level * draw()
        logits = yield from ledger.ask_one(point)
        if ledger.goal.met(logits):
            return point, logits
    raise StopError("flat")


def white_noise(ledger: Ledger) -> Tensor:
    return torch.from_numpy(ledger.random().standard_normal(ledger.source.shape)).to(ledger.source)


def round_to_bits(ledger: Ledger) -> Asking[None]:
    """Look for an adversarial 8-bit image on the ray through the nearest adversarial query.

    Rounding wipes out a change below half a level, so the ray may have to be followed far.
    """
    change = ledger.state.images["nearest"] - ledger.source
    outside, inside = 0.0, math.inf
    scale = max(1.0, 0.51 / 255 / float(change.abs().max()))
    for attempt in range(10):
        logits = yield from ledger.ask_one(to_grid(ledger.source + scale * change))
        outside, inside = (outside, scale) if ledger.goal.met(logits) else (scale, inside)
        if inside - outside < 0.003 * scale:
            break
        reach = 1 + 0.04 * 2**attempt
        scale = float(np.clip((outside + inside) / 2, scale / reach, scale * reach))
