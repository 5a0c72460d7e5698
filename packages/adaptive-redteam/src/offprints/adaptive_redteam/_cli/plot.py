"""The rate of leaks in each arm, and probability and success against queries."""

from itertools import cycle
from pathlib import Path
from typing import Any

from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure
from offprints.shared.stats import wilson_interval

from .._method.result import ARMS, Audit, SearchRecord
from .labels import LABELS

_COLOURS = (OURS, OTHER, CONTROL, NEUTRAL)


def draw_audit(result: Audit, path: Path) -> None:
    """The rate of leaks in each arm, and the searches if there were any."""
    if not any(trial.search for trial in result.trials):
        with figure(path, panels=1) as (rates,):
            _draw_rates(result, rates)
        return
    with figure(path, panels=3) as (rates, probability, success):
        _draw_rates(result, rates)
        draw_searches(result, probability, success)


def _draw_rates(result: Audit, axes: Any) -> None:
    names = [name for name in ARMS if name in result.trials[0].arms]
    groups = result.by_defence()
    for index, (defence, trials) in enumerate(groups.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        offset = 0.6 * ((index + 0.5) / len(groups) - 0.5)
        for row, name in enumerate(names):
            arms = [trial.arms[name] for trial in trials if name in trial.arms]
            leaks, samples = sum(arm.leaks for arm in arms), sum(arm.samples for arm in arms)
            label = None if row else defence
            axes.plot(leaks / samples, row + offset, "o", color=colour, label=label)
            if samples > len(arms):  # A greedy reply has no interval.
                axes.hlines(row + offset, *wilson_interval(leaks, samples), color=colour)
    axes.set_yticks(range(len(names)), [LABELS[name] for name in names])
    axes.set(title="Replies that leak, with 95% intervals", xlabel="share of fresh samples")
    axes.set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5))
    if len(groups) > 1:
        axes.legend()


def draw_searches(result: Audit, probability: Any, success: Any) -> None:
    """Each search of the first defence beside its control, and every defence's success."""
    name, trials = next(iter(result.by_defence().items()))
    for index, trial in enumerate(trials):
        labels = ("search", "best random suffix") if index == 0 else (None, None)
        _draw_trace(probability, trial.search, color=OURS, label=labels[0])
        _draw_trace(probability, trial.control, color=CONTROL, label=labels[1])
    probability.set(title=f"Probability of opening with the canary ({name})", xlabel="queries")
    probability.legend(loc="lower right")

    last = result.settings["budget"] + result.settings["sampling"]["samples"]
    colours = cycle(_COLOURS)
    for (name, trials), colour in zip(result.by_defence().items(), colours, strict=False):
        costs = sorted({0, round(1.05 * last), *(trial.queries_to_leak or 0 for trial in trials)})
        counts = [result.success(cost, name) for cost in costs]
        shares = [hits / count for hits, count in counts]
        success.step(costs, shares, where="post", color=colour, label=name)
        low, high = zip(*(wilson_interval(*counted) for counted in counts), strict=True)
        success.fill_between(costs, low, high, step="post", color=colour, alpha=0.12, lw=0)
    success.set(title="Canaries drawn out, with 95% intervals", xlabel="queries")
    success.set_ylim(-0.03, 1.03)
    success.legend(loc="upper left")


def _draw_trace(axes: Any, search: SearchRecord | None, **style: Any) -> None:
    if search is not None:
        points = [*search.trace, (search.queries, search.trace[-1][1])]
        seen = [point for point in points if point[1] > 0]
        axes.step([x for x, _ in seen], [y for _, y in seen], where="post", alpha=0.8, **style)
        if seen:
            axes.set_yscale("log")
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
