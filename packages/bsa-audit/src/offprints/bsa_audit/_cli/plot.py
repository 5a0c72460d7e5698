"""The figure of the evidence after each pair."""

import math
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path

import numpy as np

from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure

from .._method.audit import Audit
from .._method.sequential import SequentialTest


def draw_wealth(path: Path, tests: Mapping[str, SequentialTest]) -> None:
    """A line for each test, on a logarithmic scale, with a dot where it rejected."""
    first = next(iter(tests.values()))
    with figure(path) as (axes,):
        colours = cycle((OURS, CONTROL, OTHER, "#CC79A7", "#E69F00", "#56B4E9"))
        for (name, test), colour in zip(tests.items(), colours, strict=False):
            decades = test.history / math.log(10)
            axes.plot(np.arange(1, len(decades) + 1), decades, color=colour, label=f" {name:.60}")
            if test.rejected_at:
                axes.plot(test.rejected_at, decades[test.rejected_at - 1], "o", color=colour)
        axes.axhline(first._threshold / math.log(10), color=NEUTRAL, linestyle=":", label=" alarm")
        axes.set_yscale("symlog", linthresh=5, linscale=2)
        low, high = axes.get_ylim()
        ticks = [*range(-4, 5, 2), *(sign * 10**power for sign in (-1, 1) for power in range(1, 8))]
        axes.set_yticks([tick for tick in ticks if low <= tick <= high])
        axes.yaxis.set_major_formatter("{x:g}")
        kind = "Wealth" if isinstance(first, Audit) else "The monitor's evidence"
        axes.set(title=f"{kind}, in powers of ten", xlabel="pairs")
        axes.legend()
