"""The audit's figure."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io import plot

from .summary import Outcome, counted_results, share_within


def draw_audit(summary: dict[str, Any], outcomes: list[Outcome], path: Path) -> None:
    """Success against the norm at the full budget, and against the queries at one norm."""
    results = counted_results(outcomes)
    norms, budget = sorted(run.norm for run in results if run.success), summary["budget"]
    radius = summary["radius"] or statistics.median_high(norms)
    radii = sorted([0, *norms, 1.1 * max([radius, *norms])])
    crossings = [next((q for q, norm in run.history if norm <= radius), 0) for run in results]
    query_counts = sorted({0, *crossings, budget})
    by_norm = [share_within(results, norm, budget) for norm in radii]
    by_queries = [share_within(results, radius, queries) for queries in query_counts]
    with plot.figure(path, panels=2) as (left, right):
        for axes, cells, key in ((left, by_norm, "radius"), (right, by_queries, "queries")):
            x, share, low, high = np.array(
                [[cell[name] for name in (key, "share", "low", "high")] for cell in cells]
            ).T
            axes.step(x, share, where="post", color=plot.OURS)
            axes.fill_between(x, low, high, step="post", color=plot.OURS, alpha=0.15, linewidth=0)
            axes.set(ylim=(-0.02, 1.02), ylabel="share of images, with 95% interval")
        left.axvline(radius, color=plot.NEUTRAL, linestyle=":")
        left.set(title=f"Success within {budget:,} queries", xlabel="L2 norm")
        right.set(title=f"Success within norm {radius:.3g}", xlabel="queries")
