"""Compare how much methods forget at equal domain loss.

A comparison at equal steps would favour whichever method learns most slowly.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

PLAIN, SWAP, BY_SOURCE = "plain training", "the paper's loss", "the loss by source"

Reading = Mapping[str, float]  # A step, and the loss on each text: "domain", "general", ...
Curve = Sequence[Reading]  # From the starting model on.


def at_equal_learning(curves: Mapping[str, Curve]) -> dict[str, dict[str, float]]:
    """Each curve's point where it first reaches the lowest domain loss that all of them reach."""
    level = max(min(reading["domain"] for reading in curve) for curve in curves.values())
    return {name: _crossing(curve, level) for name, curve in curves.items()}


def conclude(start: Reading, level: Mapping[str, Reading]) -> str:
    """What one run's result of `at_equal_learning` shows."""
    if level[BY_SOURCE]["domain"] >= start["domain"]:
        return "One of the ways learnt nothing, so they cannot be compared."
    verdicts = []
    for control in (PLAIN, SWAP):
        gap = level[BY_SOURCE]["general"] - level[control]["general"]
        amount = "as much" if abs(gap) < 0.01 else f"{abs(gap):.2f} {'less' if gap < 0 else 'more'}"
        verdicts.append(f'{amount} {"as" if abs(gap) < 0.01 else "than"} "{control}"')
    return (
        f"For the same learning, {BY_SOURCE}, our default, forgot {' and '.join(verdicts)}. This "
        "is one small run: the README has five seeds."
    )


def _crossing(curve: Curve, level: float) -> dict[str, float]:
    """The reading, interpolated, at which the domain loss first falls to `level`."""
    for before, after in pairwise(curve):
        if before["domain"] > level >= after["domain"]:
            share = (before["domain"] - level) / (before["domain"] - after["domain"])
            return {name: (1 - share) * before[name] + share * after[name] for name in before}
    return dict(curve[0])  # Some curve never got below the start.
