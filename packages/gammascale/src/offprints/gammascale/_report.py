"""The commands' tables and files."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from ._advice import HIGHEST_GAMMA, Advice
from ._exponents import Exponent, is_short
from ._portrait import Portrait
from ._regimes import Window
from ._rules import lazy_exponent

if TYPE_CHECKING:
    from ._demo import Demo
    from ._trace import Run

_FIXES = {
    "budget too short": "Raise --steps or, if the task is hard, ask less with --max-loss or "
    "--min-accuracy.",
    "edge outside the grid": "Widen --learning-rates.",
    "too few gammas": "That needs three γ on this side, across a decade.",
}


def report_sweep(
    portrait: Portrait, model: str, data: str, out: Path | None, *, as_json: bool
) -> None:
    """Each γ's window, and the exponents."""
    conclusion = _conclude(portrait)
    result = {"model": model, "data": data, "conclusion": conclusion, **_stored(portrait)}
    if _store("sweep", result, portrait.draw, out, as_json=as_json):
        return
    rows = [
        _window_row([own for own in portrait.windows if own.gamma == gamma], portrait)
        for gamma in sorted({window.gamma for window in portrait.windows})
    ]
    recipe, seeds = portrait.recipe, len(portrait.goals)
    print_table(
        ["γ", "lowest η", "best η", "highest η", "held-out loss", "note"],
        rows,
        title=f"The rates that train {model} on {data}, with {recipe.optimizer} and {recipe.loss}. "
        f"{len(portrait.cells):,} runs of {recipe.steps:,} steps"
        + (
            f"; geometric means over {seeds} seeds."
            if seeds > 1
            else "; one seed, so no intervals."
        ),
        footer=conclusion,
    )


def report_advice(advice: Advice, *, as_json: bool) -> None:
    """A row for each γ."""
    if as_json:
        print_json(Format("gammascale/lr", 1, ["offprints-gammascale"]).document(advice))
        return
    first, footer = advice.moves[0], ""
    if advice.steps and advice.largest_gamma is None:
        footer = f"The tuned run's plateau already takes half of {advice.steps:,} steps."
    elif advice.steps:
        limit = f"{advice.largest_gamma:.2g}" + " and more" * (
            advice.largest_gamma == HIGHEST_GAMMA
        )
        footer = f"Up to γ = {limit}, the plateau should take under half of {advice.steps:,} steps."
    print_table(
        ["γ", "learning rate", *(first.layers or ()), *["plateau, steps"] * bool(first.plateau)],
        [
            [
                *(f"{own:.4g}" for own in (move.gamma, move.lr, *(move.layers or {}).values())),
                *([f"{move.plateau:,.0f}"] if move.plateau else []),
            ]
            for move in advice.moves
        ],
        footer=footer,
    )


def report_demo(demo: "Demo", out: Path | None, *, as_json: bool) -> None:
    """Each γ's run at the scaled rate, beside the control."""

    def draw(path: Path) -> None:
        from ._plot import save_demo

        save_demo(demo, path)

    def loss(run: "Run") -> str:
        return "diverged" if run.diverged else f"{run.loss[-1]:.3g}"

    def row(run: "Run", control: "Run") -> list[str]:
        cells = [f"{run.gamma:g}", f"{run.lr:.2g}", loss(run), loss(control)]
        if run.diverged or run.plateau is None:
            return cells
        return [
            *cells,
            f"{run.plateau:,.0f}",
            f"{run.alignment[-1]:.2f}",
            f"{run.movement[-1]:.2g}",
        ]

    result = vars(demo) | {"portrait": _stored(demo.portrait)}
    if not _store("demo", result, draw, out, as_json=as_json):
        print_table(
            ["γ", "scaled η", "loss", "loss, unscaled η", "plateau", "alignment", "weights moved"],
            map(row, demo.scaled, demo.unscaled),
            title="A ReLU MLP of depth 3 on handwritten digits. The held-out loss starts at 0.5, "
            "and the plateau is in steps.",
            footer=demo.conclusion,
        )


def _window_row(windows: Sequence[Window], portrait: Portrait) -> list[str]:
    def mean(values: Sequence[float | None], form: str) -> str:
        known = [value for value in values if value]
        return f"{statistics.geometric_mean(known):{form}}" if len(known) == len(values) else "-"

    gamma, trained = windows[0].gamma, sum(window.best is not None for window in windows)
    remark = "narrow" if any(map(is_short, windows)) else ""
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
        ends = " (95%: {:.1f} to {:.1f})".format(*own) if (own := portrait.depth_interval) else ""
        lines.append(f"The effective depth L is {portrait.depth:.1f}{ends}.")
    elif portrait.rich.value is not None:
        lines.append("That is not clearly above 0, so it gives no effective depth.")
    if portrait.passes > 1 and not recipe.noise:
        lines.append(
            f"Each run saw each example {portrait.passes:.1f} times, and the paper's laws are for "
            "fresh batches: see --noise."
        )
    return "\n".join(lines)


def _stored(portrait: Portrait) -> dict[str, Any]:
    return {"depth": portrait.depth, "depth_interval": portrait.depth_interval, **vars(portrait)}


def _store(
    name: str, result: object, draw: Callable[[Path], None], out: Path | None, *, as_json: bool
) -> bool:
    """Write the files and any JSON, and say whether that took the place of the table."""
    kind = Format(f"gammascale/{name}", 1, ("offprints-gammascale", "torch"))
    if out:
        kind.write(out / f"{name}.json", result)
        if can_plot("gammascale"):
            draw(out / f"{name}.png")
        note(f"Saved in {out}.")
    if as_json:
        print_json(kind.document(result))
    return as_json
