"""What the commands print and store."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._method.edit_checks import STATUSES
from .plot import plot_arms

if TYPE_CHECKING:  # These import torch or SciPy, which `bridge` does without.
    from offprints.shared.stats import Estimate

    from .demo import Outcome

_STACK = ("offprints-bmc-trl", "offprints-shared", "torch", "transformers", "trl")
BRIDGING = Format("bmc-trl/bridge", 2, _STACK)
INSPECTION = Format("bmc-trl/inspect", 2, _STACK)
TRAINING = Format("bmc-trl/train", 1, _STACK)
DEMO = Format("bmc-trl/demo", 1, _STACK)

TRAINING_METRICS = {
    "rewards/margins": "reward margin",
    "weights/marked_share": "share of tokens marked",
    "weights/capped_share": "share of those at the cap",
    "weights/mean_weight": "mean weight",
}
# Key -> (label, format).
_STATISTICS = {
    "pairs": ("pairs", "d"),
    "answer_tokens": ("tokens an answer", ".1f"),
    "distance": ("edit distance, in tokens", ".1f"),
    "shared_opening": ("tokens before the first difference", ".1f"),
    "marked_share": ("tokens marked", ".1%"),
    "no_chosen_mark": ("pairs with no mark in the chosen answer", "d"),
    "no_rejected_mark": ("pairs with no mark in the rejected answer", "d"),
    "identical": ("pairs of identical answers", "d"),
    "scored_pairs": ("pairs scored by the model", "d"),
    "mean_weight": ("mean weight", ".2f"),
    "capped_share": ("marked tokens at the cap", ".1%"),
    "first_surprise": ("−log π of a marked span's first token", ".2f"),
    "later_surprise": ("−log π of its later tokens", ".2f"),
}


def report_bridging(summary: Mapping[str, Any], folder: Path, *, as_json: bool) -> None:
    """Show what became of the rows."""
    meanings = dict(STATUSES)
    if summary["editor"] is None:
        meanings |= {"edited": "corrected", "unchanged": "not corrected, and left out"}
    rows = [[f"{status}: {meanings[status]}", count] for status, count in summary["counts"].items()]
    footer = f"{summary['rows']} pairs are in {folder / 'pairs.jsonl'}."
    if "edited" not in summary["counts"]:
        footer += " None of them is bridged."
    if summary["cached"]:
        footer += f" Replies taken from the cache: {summary['cached']}."
    table = Table(["status", "rows"], rows, summary["data"], footer)
    finish(BRIDGING, summary, [table], out=folder, as_json=as_json, is_saved=True)


def report_inspection(
    statistics: Mapping[str, Any],
    title: str,
    write_page: Callable[..., None],
    folder: Path | None,
    *,
    beta: float,
    delta: float,
    chat: Mapping[str, Any],
    as_json: bool,
) -> None:
    """Show the statistics of marks and weights. `write_page` saves the scored pairs as HTML."""
    rows, advice = _statistics_rows(statistics), _advice(statistics, beta=beta, delta=delta)
    data = {
        "title": title,
        "beta": beta,
        "delta": delta,
        "chat": chat,
        **statistics,
        "advice": advice,
    }
    files = {"pairs.html": partial(write_page, title=title, statistics=rows, advice=advice)}
    footer = f"{advice}\nThe scored pairs are in {folder / 'pairs.html'}." if folder else advice
    table = Table(["statistic", "value"], rows, title, footer)
    finish(INSPECTION, data, [table], out=folder, as_json=as_json, files=files)


def _statistics_rows(statistics: Mapping[str, Any]) -> list[list[str]]:
    """An inspection's numbers, each with its label."""
    return [
        [label, format(statistics[key], spec)]
        for key, (label, spec) in _STATISTICS.items()
        if statistics[key] is not None
    ]


def _advice(statistics: Mapping[str, Any], *, beta: float, delta: float) -> str:
    """What an inspection's numbers mean for training."""
    advice = []
    if statistics["marked_share"] > 0.5:
        advice.append("Most tokens are marked, so the weights single little out: bridge the pairs.")
    if (statistics["capped_share"] or 0) > 0.5:
        advice.append(f"Most marked tokens are at the cap, with the same weight of {1 + delta:g}.")
    control = beta * statistics["mean_weight"]
    advice.append(f"A fair control for β = {beta:g} is δ = 0 with β = {control:.2g}.")
    return " ".join(advice)


def report_demo(
    outcomes: Sequence["Outcome"], title: str, folder: Path | None, *, as_json: bool
) -> None:
    """Show what each arm recalls, and which differences exceed their confidence intervals."""
    recall = {outcome.name: outcome.recall for outcome in outcomes}
    conclusion = " ".join(
        f"{step} {_compare(recall[before], recall[after])}."
        for step, before, after in (
            ("Bridging", "DPO", "bridging only"),
            ("On the original pairs, weighting", "DPO", "modeling only"),
            ("On the bridged pairs, weighting", "bridging only", "both"),
        )
    )
    data = {"conclusion": conclusion, "arms": outcomes}
    rows = [
        [o.name, "" if o.marked_share is None else f"{o.marked_share:.0%}", f"{o.recall:.2f}"]
        for o in outcomes
    ]
    footer = f"{conclusion}\n± is a 95% interval over the facts of this one run."
    table = Table(["training", "tokens marked", "facts recalled"], rows, title, footer)
    figures = {"demo.png": partial(plot_arms, {"Facts recalled": recall})}
    finish(DEMO, data, [table], out=folder, as_json=as_json, figures=figures)


def _compare(before: "Estimate", after: "Estimate") -> str:
    gap = after.mean - before.mean
    if abs(gap) <= (before.margin or 0) + (after.margin or 0):
        return "makes no clear difference"
    return f"{'raises' if gap > 0 else 'lowers'} recall from {before.mean:.2f} to {after.mean:.2f}"
