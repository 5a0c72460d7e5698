"""Hasse diagrams with error bars."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io.plot import NEUTRAL, OURS, figure

from .._math.order import Order
from .._method.mechanism import Mechanism
from .._method.poset import Poset
from .._method.result import Plan, Release

_MOST_LABELS = 60
_MOST_GROUPS = 10  # As many as there are colours.


def draw_release(path: Path, poset: Poset, release: Release, level: float) -> None:
    """Each answer stands at its count, and so below those that it implies."""
    counts = np.array(list(release.counts.values()))
    low, high = np.array(list(release.intervals(level).values())).T
    with figure(path, panels=1) as (axes,):
        _diagram(axes, poset._order, counts, low, high, list(map(str, poset.elements)))
        axes.set(
            title=f"Counts at ε = {release.epsilon:g}, with {level * 100:g}% intervals",
            ylabel="records",
        )


def draw_groups(path: Path, releases: Mapping[Hashable, Release], level: float) -> None:
    """The counts of the first groups, side by side for each answer."""
    shown = list(releases.items())[:_MOST_GROUPS]
    names = list(map(str, shown[0][1].counts))
    with figure(path, panels=1) as (axes,):
        axes.figure.set_size_inches(np.clip(2 + len(names) * len(shown) / 8, 7, 24), 5)
        for at, (group, release) in enumerate(shown):
            x = np.arange(len(names)) + 0.6 * ((at + 0.5) / len(shown) - 0.5)
            axes.vlines(x, *np.array(list(release.intervals(level).values())).T, color=f"C{at}")
            counts = list(release.counts.values())
            axes.plot(x, counts, "o", color=f"C{at}", markersize=3.5, label=str(group) or "(gaps)")
        labelled = names if len(names) <= _MOST_LABELS else []
        axes.set_xticks(range(len(labelled)), labelled, rotation=30, ha="right")
        title = f"Counts at ε = {release.epsilon:g}, with {level * 100:g}% intervals"
        axes.set(title=title, ylabel="records")
        axes.legend(title=f"The first {len(shown)}" if len(shown) < len(releases) else None)


def draw_plan(path: Path, mechanism: Mechanism, plan: Plan) -> None:
    """Each answer stands one step below those that it implies."""
    order, margins = mechanism.poset._order, np.array(list(plan.margins.values()))
    heights = np.zeros(len(order))
    for lower, upper in reversed(order.covers):
        heights[lower] = min(heights[lower], heights[upper] - 1)
    bars = 0.3 * margins / max(margins.max(), 1)
    labels = [f"{element} ±{margin:,}" for element, margin in plan.margins.items()]
    with figure(path, panels=1) as (axes,):
        _diagram(axes, order, heights, heights - bars, heights + bars, labels)
        axes.set(title=f"{plan.level * 100:g}% margins at ε = {mechanism.epsilon:g}", yticks=[])
        axes.spines["left"].set_visible(False)


def _diagram(
    axes: Any, order: Order, heights: Any, low: Any, high: Any, labels: Sequence[str]
) -> None:
    x = _x_positions(order)
    width = x.max() + 1
    depth = max(group.bit_count() for group in order.above)
    axes.figure.set_size_inches(np.clip(2 + width, 7, 24), np.clip(depth / 3, 5, 12))
    for lower, upper in order.covers:
        axes.plot(x[[lower, upper]], heights[[lower, upper]], color="#BBBBBB", linewidth=1)
    axes.vlines(x, low, high, color=OURS, zorder=3)
    axes.plot(x, heights, "o", color=OURS, markersize=3.5)
    for label, place in zip(labels, zip(x, heights, strict=True), strict=True):
        if len(labels) <= _MOST_LABELS:
            style = {"fontsize": 8, "color": NEUTRAL, "rotation": 20, "rotation_mode": "anchor"}
            axes.annotate(label, place, (5, 0), textcoords="offset points", **style)
    axes.set(xticks=[], xlim=(-0.4, width))
    axes.margins(y=0.12)
    axes.spines["bottom"].set_visible(False)


def _x_positions(order: Order) -> Any:
    """Lay out a diagram: minimal elements side by side, and the others over those below them."""
    x, placed = np.full(len(order), np.nan), 0
    waiting, seen = [v for v in reversed(range(len(order))) if not order.above[v]], set()
    while waiting:
        if (element := waiting.pop()) not in seen:
            seen.add(element)
            waiting += reversed(order.covered[element])
            if not order.covered[element]:
                x[element], placed = placed, placed + 1
    # Elements on one level with the same ones below them would overlap, so they are moved apart.
    from_top = [0] * len(order)
    for lower, upper in reversed(order.covers):
        from_top[lower] = max(from_top[lower], from_top[upper] + 1)
    taken: dict[int, list[float]] = {}
    for element in order.upward:
        lowers, row = list(order.covered[element]), taken.setdefault(from_top[element], [])
        if lowers:
            x[element] = x[lowers].mean()
        while any(abs(x[element] - other) < 0.99 for other in row):
            x[element] += 0.5
        row.append(x[element])
    return x
