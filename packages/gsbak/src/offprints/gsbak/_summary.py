"""An audit in numbers. A failed search counts as a norm beyond all others, and is never dropped."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from scipy import stats

from ._audit import Audit, Finding
from ._result import Result


def describe(finding: Finding, classes: list[str]) -> dict[str, Any]:
    """One search, as it is stored."""
    result = finding.result
    facts = ("success", "norm", "queries", "status", "invalid", "history")
    tops = {
        when: [{"class": number, "name": classes[number]} for number in getattr(result, when)]
        for when in ("before", "after")
    }
    return {"name": finding.name, **{fact: getattr(result, fact) for fact in facts}, **tops}


def share_within(results: Sequence[Result], radius: float, queries: int) -> dict[str, Any]:
    """The share of the searches that came within `radius`, with Wilson's 95% interval."""
    hits = sum(result.norm_at(queries) <= radius for result in results)
    low, high = stats.binomtest(hits, len(results)).proportion_ci(method="wilson")
    share = {"share": hits / len(results), "low": float(low), "high": float(high)}
    return {"radius": radius, "queries": queries, "hits": hits, **share}


def summarise(
    job: Audit, findings: list[Finding], radius: float | None, max_share: float
) -> dict[str, Any]:
    """The data of `audit.json`. Images that meet the goal unchanged are listed, but not counted."""
    results = [each.result for each in findings if each.result.status != "already"]
    marks = sorted({max(1, job.budget // part) for part in (8, 4, 2, 1)}) if results else []
    norms = [result.norm for result in results if result.success]
    radii = {radius} if radius else set()
    if norms:  # Four round numbers, of which the largest holds every success.
        largest = 2.0 ** math.ceil(math.log2(max(norms)))
        radii |= {largest / 2**halvings for halvings in range(4)}
    return {
        "model": job.classifier.name,
        "options": job.options,
        "budget": job.budget,
        "counted": len(results),
        "medians": [
            {"queries": mark, "norm": statistics.median(each.norm_at(mark) for each in results)}
            for mark in marks
        ],
        "success": [share_within(results, each, mark) for each in sorted(radii) for mark in marks],
        "radius": radius,
        "max_share": max_share,
        "verdict": None if radius is None else _verdict(results, len(findings), radius, max_share),
        "images": [describe(finding, job.classifier.classes) for finding in findings],
    }


def _verdict(results: list[Result], images: int, radius: float, max_share: float) -> str:
    """A search that never found the boundary says nothing, so it cannot help the model to pass."""
    fallen = sum(result.norm <= radius for result in results)
    unknown = sum(not result.success for result in results)
    if not results:
        return "undecided"
    if fallen / len(results) > max_share:
        return "failed"
    is_doubtful = (fallen + unknown) / len(results) > max_share or 2 * len(results) < images
    return "undecided" if is_doubtful else "passed"
