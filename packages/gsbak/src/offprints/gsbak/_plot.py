"""The audit's figure."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.io import plot

from ._audit import Finding
from ._summary import share_within


def draw_audit(summary: dict[str, Any], findings: list[Finding], path: Path) -> None:
    """Success against the norm at the full budget, and against the queries at one norm."""
    results = [each.result for each in findings if each.result.status != "already"]
    norms, budget = sorted(each.norm for each in results if each.success), summary["budget"]
    radius = summary["radius"] or statistics.median_high(norms)
    radii = sorted([0, *norms, 1.1 * max([radius, *norms])])
    crossings = [next((q for q, norm in each.history if norm <= radius), 0) for each in results]
    by_norm = [share_within(results, each, budget) for each in radii]
    by_queries = [share_within(results, radius, each) for each in sorted({0, *crossings, budget})]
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
