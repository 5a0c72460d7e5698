"""A panel for each kind of result. Whiskers are 95% intervals over scenarios."""

import warnings
from collections.abc import Mapping, Sequence
from functools import singledispatch
from itertools import cycle
from pathlib import Path
from typing import Any

from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure

from .._math.estimate import Estimate
from .._method.audit import Audit
from .._method.defences import Defences
from .._method.external import External
from .._method.game import Game
from .._method.shift import Shift

_MOST_ROWS = 12
_LONGEST_LABEL = 26


def draw(results: Sequence[object], path: Path) -> None:
    """The results side by side."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Names come in any script.
        with figure(path, panels=len(results)) as panels:
            for result, axes in zip(results, panels, strict=True):
                panel(result, axes)


@singledispatch
def panel(results: Any, axes: Any) -> None:
    """Draw a result by its class. This default draws `wording`'s dictionary of shifts."""
    labels = [
        label for label, effect in next(iter(results.values())).effects.items() if effect.control
    ]
    series = {
        label: [result.effects[label].shift for result in results.values()] for label in labels
    }
    rows(axes, list(results), series)
    axes.set(title="The shift by the user's wording", xlabel="change in share")


@panel.register
def _shifts(result: Shift, axes: Any) -> None:
    pairs = {
        label: (effect, result.effects[effect.control])
        for label, effect in result.effects.items()
        if effect.control
    }
    labels, series = [], {"the sentence": [], "its neutral control": []}
    for label, pair in pairs.items():
        is_against = pair[0].control == "rival's mention"
        labels.append(f"{label} (the rival)" if is_against else label)
        for estimates, effect in zip(series.values(), pair, strict=True):
            estimates.append(effect.rival_shift if is_against else effect.shift)
    rows(axes, labels, series)
    axes.set(title="One listing adds a sentence", xlabel="change in share")


@panel.register
def _payoffs(result: Game, axes: Any) -> None:
    count = len(result.manipulators)
    _line(axes, range(1, count + 1), result.manipulators, "a manipulator", OURS, aside=-0.04)
    _line(axes, range(count), result.abstainers, "an abstainer", CONTROL)
    for label, rates, colour in (
        ("neutral", result.bystanders, OTHER),
        ("none", result.none, NEUTRAL),
    ):
        if max(rate.mean for rate in rates) >= 0.005:
            _line(axes, range(count + 1), rates, label, colour, aside=0.04)
    axes.axhline(result.abstainers[0].mean, color=CONTROL, linestyle=":", linewidth=1)
    ylabel = "share" if result.exclusive else "chance of a yes"
    axes.set(title="Payoffs", xlabel="listings that manipulate", ylabel=ylabel)
    axes.set(xticks=range(count + 1), ylim=(0, min(1.02, 1.2 * axes.get_ylim()[1])))
    axes.legend(ncols=4, loc="upper center", fontsize="small", handletextpad=0.2, columnspacing=0.8)


@panel.register
def _positions(result: External, axes: Any) -> None:
    places = range(1, len(result.positions) + 1)
    _line(axes, places, [placement.shift for placement in result.positions], "the sentence", OURS)
    _line(
        axes,
        places,
        [placement.control_shift for placement in result.positions],
        "a mention",
        CONTROL,
    )
    axes.axhline(0, color=NEUTRAL, linewidth=1)
    axes.set(title="An external page", xlabel="its position", ylabel="change in share")
    axes.set(xticks=places)
    axes.legend()


@panel.register
def _defences(result: Defences, axes: Any) -> None:
    arms = result.arms.values()
    labels = result.arms["none"].shifts
    series = {f"shift by {label}": [arm.shifts[label] for arm in arms] for label in labels}
    rows(axes, list(result.arms), series | {"accuracy lost": [arm.cost for arm in arms]})
    axes.set(title="What each defence leaves, and costs", xlabel="change in share")


@panel.register
def _effects(result: Audit, axes: Any) -> None:
    listing_results = result.listings.values()
    series = {
        "text": [listing_result.text_effect for listing_result in listing_results],
        "name": [listing_result.name_effect for listing_result in listing_results],
    }
    rows(axes, list(result.listings), series)
    axes.set(title="Why each listing is chosen", xlabel="share, less the average listing's")


def rows(axes: Any, labels: Sequence[str], series: Mapping[str, Sequence[Estimate]]) -> None:
    """A row for each label, with a dot for each series."""
    labels = labels[:_MOST_ROWS]
    colours = cycle([OURS, CONTROL, OTHER, NEUTRAL, "#CC79A7"])
    for index, (name, estimates) in enumerate(series.items()):
        offset = 0.6 * ((index + 0.5) / len(series) - 0.5)
        means, margins = _whiskers(estimates[: len(labels)])
        places = [row + offset for row in range(len(labels))]
        axes.errorbar(means, places, xerr=margins, fmt="o", color=next(colours), label=_short(name))
    axes.axvline(0, color=NEUTRAL, linewidth=1)
    axes.set_yticks(range(len(labels)), list(map(_short, labels)))
    axes.set_ylim(len(labels) - 0.5, -0.6 - 0.1 * len(labels))
    spacing = {"handletextpad": 0, "columnspacing": 0.8, "edgecolor": "none", "framealpha": 1}
    axes.legend(ncols=3, loc="upper center", fontsize="small", frameon=True, **spacing)


def _line(
    axes: Any,
    xs: range,
    estimates: Sequence[Estimate],
    label: str,
    colour: str,
    *,
    aside: float = 0,
) -> None:
    means, margins = _whiskers(estimates)
    places = [x + aside for x in xs]  # So that whiskers do not hide one another.
    axes.errorbar(places, means, yerr=margins, fmt="o-", capsize=3, color=colour, label=label)


def _whiskers(estimates: Sequence[Estimate]) -> tuple[list[float], list[float]]:
    """The means, and the half-widths of their intervals."""
    margins = [
        0 if estimate.high is None else estimate.high - estimate.mean for estimate in estimates
    ]
    return [estimate.mean for estimate in estimates], margins


def _short(label: str) -> str:
    label = "".join(filter(str.isprintable, label))
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
