"""The self-test's figure."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure


def draw_rates(path: Path, arms: Mapping[str, Sequence[float]], names: Sequence[str]) -> None:
    """For each of the rates, a bar for each of the four models."""
    with figure(path) as (axes,):
        for number, colour in enumerate((NEUTRAL, CONTROL, OTHER, OURS)):
            label, rates = list(arms.items())[number]
            places = np.arange(len(names)) + 0.2 * (number - 1.5)
            bars = axes.bar(places, 100 * np.array(rates), 0.19, color=colour, label=label)
            axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(names)), names)
        axes.set(ylabel="% of held-out images", ylim=(0, 108), axisbelow=True)
        axes.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
