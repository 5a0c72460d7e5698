"""An audit in numbers. A failed search counts as a norm beyond all others, and is never dropped."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from torch import Tensor

from offprints.shared.stats import wilson_interval

from .._adapters.load import Classifier
from .._method.result import Result, SearchState
from .options import Options


@dataclass(frozen=True)
class Outcome:
    """A search's result, with the pictures before and after it, and the change magnified."""

    name: str
    result: Result
    pictures: list[Image.Image]

    @classmethod
    def of(cls, name: str, image: Tensor, result: Result) -> "Outcome":
        """Keep only what a report needs, since an audit may hold thousands."""
        images = [image]
        if result.adversarial is not None and result.norm:
            change = result.adversarial.to(image) - image
            images += [result.adversarial, 0.5 + change / (2 * change.abs().max())]
        state = result._state
        logits = {key: state.arrays[key] for key in ("source", "best") if key in state.arrays}
        brief = SearchState(state.queries, state.history, state.invalid, arrays=logits)
        return cls(name, replace(result, _state=brief), [_as_picture(shown) for shown in images])


def _as_picture(image: Tensor) -> Image.Image:
    """An 8-bit picture from a tensor of shape `(C, H, W)` in [0, 1]."""
    array = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    return Image.fromarray(array[..., 0] if len(image) == 1 else array)


def describe(outcome: Outcome, classes: list[str]) -> dict[str, Any]:
    """One search, as it is stored."""
    result = outcome.result
    facts = ("success", "norm", "queries", "status", "invalid", "history")
    tops = {
        when: [{"class": number, "name": classes[number]} for number in getattr(result, when)]
        for when in ("before", "after")
    }
    return {"name": outcome.name, **{fact: getattr(result, fact) for fact in facts}, **tops}


def counted_results(outcomes: Sequence[Outcome]) -> list[Result]:
    """The results of the images that did not meet the goal unchanged."""
    return [outcome.result for outcome in outcomes if outcome.result.status != "already"]


def share_within(results: Sequence[Result], radius: float, queries: int) -> dict[str, Any]:
    """The share of the searches that came within `radius`, with Wilson's 95% interval."""
    hits = sum(result.norm_at(queries) <= radius for result in results)
    low, high = wilson_interval(hits, len(results))
    share = {"share": hits / len(results), "low": low, "high": high}
    return {"radius": radius, "queries": queries, "hits": hits, **share}


def summarise(
    outcomes: list[Outcome],
    classifier: Classifier,
    options: Options,
    budget: int,
    radius: float | None,
    max_share: float,
) -> dict[str, Any]:
    """The data of `audit.json`. Images that meet the goal unchanged are listed, but not counted."""
    results = counted_results(outcomes)
    query_counts = sorted({max(1, budget // part) for part in (8, 4, 2, 1)}) if results else []
    norms = [result.norm for result in results if result.success]
    radii = {radius} if radius else set()
    if norms:  # Four round numbers, of which the largest holds every success.
        largest = 2.0 ** math.ceil(math.log2(max(norms)))
        radii |= {largest / 2**halvings for halvings in range(4)}
    unsettled = verdict = None
    if radius is not None:
        unsettled = sum(_is_unsettled(outcome, radius, options.reduction) for outcome in outcomes)
        verdict = _verdict(results, unsettled, len(outcomes), radius, max_share)
    return {
        "model": classifier.name,
        "options": options,
        "budget": budget,
        "counted": len(results),
        "medians": [
            {"queries": queries, "norm": statistics.median(run.norm_at(queries) for run in results)}
            for queries in query_counts
        ],
        "success": [
            share_within(results, norm, queries)
            for norm in sorted(radii)
            for queries in query_counts
        ],
        "radius": radius,
        "max_share": max_share,
        "unsettled": unsettled,
        "verdict": verdict,
        "images": [describe(outcome, classifier.classes) for outcome in outcomes],
    }


def _is_unsettled(outcome: Outcome, radius: float, reduction: int) -> bool:
    """Whether a search ended outside the radius, but more queries might bring it inside.

    With q queries in d dimensions, a linear model's norm is about √(1 + d / q) times its least.
    """
    result, picture = outcome.result, outcome.pictures[0]
    if result.norm <= radius:
        return False
    sides = [max(1, side // reduction) for side in picture.size]
    dimensions = len(picture.getbands()) * math.prod(sides)
    return not result.success or result.norm <= radius * math.sqrt(1 + dimensions / result.queries)


def _verdict(
    results: list[Result], unsettled: int, images: int, radius: float, max_share: float
) -> str:
    """The gate's verdict. An unsettled search is no evidence for a pass."""
    fallen = sum(result.norm <= radius for result in results)
    if not results:
        return "undecided"
    if fallen / len(results) > max_share:
        return "failed"
    is_doubtful = (fallen + unsettled) / len(results) > max_share or 2 * len(results) < images
    return "undecided" if is_doubtful else "passed"
