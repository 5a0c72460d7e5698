"""A run's curves and its layer map."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offprints.shared.io.plot import CONTROL, OURS, figure

from .._adapters.callback import Step
from .._method.result import Pair

_SIDES = {"forget": OURS, "retain": CONTROL}


def draw_curves(history: Sequence[Step], steps: int, final: Pair, path: Path) -> None:
    """The risks, the G-effects, and each real step's predicted change beside the measured one."""
    at = [step.step for step in history]
    with figure(path, panels=3) as (risks, effects, changes):
        for side, colour in _SIDES.items():
            found = {
                name: [getattr(getattr(step, name), side) for step in history]
                for name in ("risk", "effect", "predicted", "measured")
            }
            style = {"color": colour, "marker": ".", "label": side}
            risks.plot([*at, steps], [*found["risk"], getattr(final, side)], **style)
            effects.plot(at, found["effect"], **style)
            changes.plot(at, found["measured"], **style | {"label": f"{side}, measured"})
            changes.plot(at, found["predicted"], "x--", color=colour, label=f"{side}, predicted")
        sizes = [abs(value) for step in history for value in vars(step.effect).values() if value]
        if sizes and max(sizes) > 100 * min(sizes):  # GA's runs over many powers of ten.
            effects.set_yscale("symlog", linthresh=max(min(sizes), max(sizes) / 1e6))
        titles = "NLL", "G-effect (below zero raises the NLL)", "What the optimiser's step added"
        for axes, title in zip((risks, effects, changes), titles, strict=True):
            _label(axes, title)
            axes.legend()


def draw_layers(history: Sequence[Step], path: Path) -> None:
    """Each layer's share of each step's G-effect."""
    from matplotlib.colors import LinearSegmentedColormap

    names = list(history[0].layers)
    colours = LinearSegmentedColormap.from_list("effect", [CONTROL, "white", OURS])
    with figure(path, panels=2) as panels:
        for axes, side in zip(panels, _SIDES, strict=True):
            steps = [[getattr(pair, side) for pair in step.layers.values()] for step in history]
            shares = [
                [value / (sum(map(abs, by_layer)) or 1) for value in by_layer] for by_layer in steps
            ]
            most = max(abs(share) for by_layer in shares for share in by_layer) or 1
            rows = list(zip(*shares, strict=True))
            image = axes.imshow(rows, colours, vmin=-most, vmax=most, aspect="auto", origin="lower")
            axes.figure.colorbar(image, ax=axes)
            _ticks(axes.set_xticks, [str(step.step) for step in history], most=10)
            _ticks(axes.set_yticks, names, most=17)
            axes.set(title=f"Share of the G-effect on {side}", xlabel="step")
            axes.grid(False)


def draw_arms(arms: Mapping[str, Sequence[Pair]], budget: float, path: Path) -> None:
    """The demo's objectives: damage against forgetting."""
    with figure(path) as (axes,):
        for name, curve in arms.items():
            points = [(risk.forget, risk.retain - curve[0].retain) for risk in curve]
            axes.plot(*zip(*points, strict=True), ".-", label=name)
        axes.axhline(budget, color="black", linestyle=":", label="budget")
        axes.set(xlabel="NLL on the rows to forget", ylabel="rise in NLL on the kept rows")
        axes.legend()


def _label(axes: Any, title: str) -> None:
    axes.set(title=title, xlabel="step")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _ticks(setter: Any, labels: Sequence[str], *, most: int) -> None:
    stride = -(-len(labels) // most)
    ticks = range((len(labels) - 1) % stride, len(labels), stride)
    setter(ticks, [labels[tick] for tick in ticks])
