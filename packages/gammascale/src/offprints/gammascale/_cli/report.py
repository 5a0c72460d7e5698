"""The commands' tables and files."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._math.rules import lazy_exponent
from .._method.advice import HIGHEST_GAMMA, Advice
from .._method.exponents import Exponent, is_narrow
from .._method.regimes import Window
from .._method.result import Portrait, Run
from .plot import plot_demo

if TYPE_CHECKING:
    from .demo import Demo

_STACK = ("offprints-gammascale", "torch")
SWEEP, DEMO = Format("gammascale/sweep", 2, _STACK), Format("gammascale/demo", 2, _STACK)
ADVICE = Format("gammascale/lr", 1, ["offprints-gammascale"])

_FIXES = {
    "budget too short": "Raise --steps or, if the task is hard, ask less with --max-loss or "
    "--min-accuracy.",
    "edge outside the grid": "Widen --learning-rates.",
    "too few gammas": "That needs three γ on this side, across a decade.",
    "out of time": "Raise --max-minutes.",
}


def report_sweep(
    portrait: Portrait, model: str, data: str, out: Path | None, *, as_json: bool
) -> None:
    """Show the learning rates that train at each γ, and the exponents."""
    conclusion = _conclude(portrait)
    result = {"model": model, "data": data, "conclusion": conclusion, **_portrait_fields(portrait)}
    rows = [
        _window_row([window for window in portrait.windows if window.gamma == gamma], portrait)
        for gamma in sorted({window.gamma for window in portrait.windows})
    ]
    recipe, seeds = portrait.recipe, len(portrait.goals)
    averaging = f"geometric means over {seeds} seeds" if seeds > 1 else "one seed, so no intervals"
    title = (
        f"The rates that train {model} on {data}, with {recipe.optimizer} and {recipe.loss}. "
        f"{len(portrait.cells):,} runs of {recipe.steps:,} steps; {averaging}."
    )
    header = ["γ", "lowest η", "best η", "highest η", "held-out loss", "note"]
    table, figures = Table(header, rows, title, conclusion), {"sweep.png": portrait.draw}
    finish(SWEEP, result, [table], out=out, as_json=as_json, figures=figures)


def report_advice(advice: Advice, *, as_json: bool) -> None:
    """Show the learning rate and the plateau for each γ."""
    header, rows = ["γ", "learning rate", *(advice.moves[0].layers or ())], []
    if advice.moves[0].plateau:
        header.append("plateau, steps")
    for move in advice.moves:
        row = [f"{value:.4g}" for value in (move.gamma, move.lr, *(move.layers or {}).values())]
        if move.plateau:
            row.append(f"{move.plateau:,.0f}")
        rows.append(row)
    footer = ""
    if advice.steps and advice.largest_gamma is None:
        footer = f"The tuned run's plateau already takes half of {advice.steps:,} steps."
    elif advice.steps:
        limit = f"{advice.largest_gamma:.2g}"
        if advice.largest_gamma == HIGHEST_GAMMA:
            limit += " and more"
        footer = f"Up to γ = {limit}, the plateau should take under half of {advice.steps:,} steps."
    finish(ADVICE, advice, [Table(header, rows, footer=footer)], out=None, as_json=as_json)


def report_demo(demo: "Demo", out: Path | None, *, as_json: bool) -> None:
    """Show each γ's run at the scaled learning rate, beside the run at the unscaled one."""
    result = vars(demo) | {"portrait": _portrait_fields(demo.portrait)}
    table = Table(
        ["γ", "scaled η", "loss", "loss, unscaled η", "plateau", "alignment", "weights moved"],
        list(map(_demo_row, demo.scaled, demo.unscaled)),
        title="A ReLU MLP of depth 3 on handwritten digits. The held-out loss starts at 0.5, "
        "and the plateau is in steps.",
        footer=demo.conclusion,
    )
    figures = {"demo.png": partial(plot_demo, demo.portrait, demo.scaled, demo.unscaled)}
    finish(DEMO, result, [table], out=out, as_json=as_json, figures=figures)


def _demo_row(scaled: Run, unscaled: Run) -> list[str]:
    row = [f"{scaled.gamma:g}", f"{scaled.lr:.2g}"]
    row += ["diverged" if run.diverged else f"{run.loss[-1]:.3g}" for run in (scaled, unscaled)]
    if not scaled.diverged and scaled.plateau is not None:
        row += [f"{scaled.plateau:,.0f}", f"{scaled.alignment[-1]:.2f}"]
        row.append(f"{scaled.movement[-1]:.2g}")
    return row


def _window_row(windows: Sequence[Window], portrait: Portrait) -> list[str]:
    def mean(values: Sequence[float | None], form: str) -> str:
        known = [value for value in values if value]
        return f"{statistics.geometric_mean(known):{form}}" if len(known) == len(values) else "-"

    gamma, trained = windows[0].gamma, sum(window.best is not None for window in windows)
    remark = "narrow" if any(map(is_narrow, windows)) else ""
    if not all(window.bracketed for window in windows):
        remark = "cut by the grid"
    if trained < len(windows):
        remark = f"{trained} of {len(windows)} seeds trained" if trained else "nothing trained"
    return [
        f"{gamma:.3g}",
        mean([window.lr_min for window in windows], ".1e"),
        mean([portrait.best_lr(gamma)], ".1e"),
        mean([window.lr_max for window in windows], ".1e"),
        mean([window.best.loss if window.best else None for window in windows], ".3f"),
        remark,
    ]


def _conclude(portrait: Portrait) -> str:
    def sentence(side: str, exponent: Exponent, theory: str) -> str:
        if exponent.value is None:
            return f"The {side} exponent is not fitted: {exponent}. {_FIXES[exponent.status]}"
        span = f"{exponent.gammas[0]:.3g} to {exponent.gammas[-1]:.3g}"
        return f"The {side} exponent of the highest η is {exponent} over γ = {span} ({theory})."

    recipe, power = portrait.recipe, lazy_exponent(portrait.recipe.optimizer)
    by_accuracy = all(goal.max_loss is None for goal in portrait.goals.values())
    lines = [
        sentence("lazy", portrait.lazy, f"theory: {1 if by_accuracy else power}"),
        sentence("rich", portrait.rich, f"theory: {power}/L"),
    ]
    if portrait.depth:
        interval = portrait.depth_interval
        ends = f" (95%: {interval[0]:.1f} to {interval[1]:.1f})" if interval else ""
        lines.append(f"The effective depth L is {portrait.depth:.1f}{ends}.")
    elif portrait.rich.value is not None:
        lines.append("That is not clearly above 0, so it gives no effective depth.")
    if not portrait.finished:
        lines.append("The time ran out before all seeds and γ were done.")
    if portrait.passes > 1 and not recipe.noise:
        lines.append(
            f"Each run saw each example {portrait.passes:.1f} times, and the paper's laws are for "
            "fresh batches: see --noise."
        )
    return "\n".join(lines)


def _portrait_fields(portrait: Portrait) -> dict[str, Any]:
    return {"depth": portrait.depth, "depth_interval": portrait.depth_interval, **vars(portrait)}
