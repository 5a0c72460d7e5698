"""What the commands print and store."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._method.config import Recipe
from .._method.plot import draw_curves
from .._method.result import Comparison, Probe
from .demo import DEPTH, DRAWS, WIDTH, Demo
from .plot import draw_accuracies

PROBE, COMPARE, DEMO = (
    Format(f"graphnormv2/{name}", 1, ("offprints-graphnormv2", "torch", "torch-geometric"))
    for name in ("probe", "compare", "demo")
)
_MOST_ROWS = 24


def report_probe(found: Probe, about: dict[str, Any], out: Path | None, *, as_json: bool) -> None:
    """The measures by layer. A deep model's table shows the layers 1, 2, 4, 8, ... and the last."""
    layers, rows, last = [], [], found.measures[-1]
    for number, (name, measure) in enumerate(zip(found.layers, found.measures, strict=True), 1):
        layers.append({"name": name, **vars(measure)})
        is_power_of_two = number.bit_count() == 1
        if len(found.layers) <= _MOST_ROWS or is_power_of_two or number == len(found.layers):
            rows.append([name, *(f"{value:.3g}" for value in vars(measure).values())])
    title = f"{about['data']}: {about['nodes']:,} nodes, {about['features']:,} features"
    if about["graphs"] > 1:
        title += f", means over {about['graphs']:,} graphs"
    verdict = (
        f"In the last layer, {last.share:.2g} of the features' squared size lies outside the "
        f"dominant eigenvector, and their rank is {last.rank:.3g}. A share near 0 is oversmoothing."
    )
    footer = "The last layer's output is not finite." if math.isnan(last.mu) else verdict
    table = Table(["layer", "mu", "share", "rank", "energy"], rows, title, footer)
    figures = {"probe.png": found.draw}
    finish(PROBE, about | {"layers": layers}, [table], out=out, as_json=as_json, figures=figures)


def report_comparison(
    found: Comparison, data: Path, classes: int, recipe: Recipe, out: Path | None, *, as_json: bool
) -> None:
    """Accuracy by norm and depth, whether the best at the greatest depth leads, and what to use."""
    conclusion = _conclude(found)
    result: dict[str, Any] = {"data": data, "classes": classes, "recipe": recipe}
    result |= {"conclusion": conclusion, "runs": found.runs}
    title = f"{data}: test accuracy on {classes} classes"
    if (seeds := len({run.seed for run in found.runs})) > 1:
        title += f", with 95% intervals over {seeds} seeds"
    rows = [
        [norm, *(f"{found.accuracy(norm, depth):.3f}" for depth in found.depths)]
        for norm in found.norms
    ]
    table = Table(["norm", *(f"depth {depth}" for depth in found.depths)], rows, title, conclusion)
    figures = {"compare.png": partial(draw_accuracies, {data.name: found})}
    finish(COMPARE, result, [table], out=out, as_json=as_json, figures=figures)


def report_demo(demo: Demo, out: Path | None, *, as_json: bool) -> None:
    """Each arm's share at three depths, and its rank at the last."""
    depths = (DEPTH // 16, DEPTH // 4, DEPTH)
    table = Table(
        ["arm", *(f"share at {depth}" for depth in depths), f"rank at {DEPTH}"],
        [
            [arm, *(f"{curve[depth - 1].share:.2g}" for depth in depths), f"{curve[-1].rank:g}"]
            for arm, curve in demo.curves.items()
        ],
        title=f"Linear GCN layers of width {WIDTH} on the karate club, medians of {DRAWS} "
        "random draws. The share of the features outside the dominant eigenvector is 0 when "
        "they are oversmoothed.",
        footer=demo.conclusion,
    )
    curves = {arm: [vars(measure) for measure in curve] for arm, curve in demo.curves.items()}
    figures = {"demo.png": partial(draw_curves, curves)}
    finish(DEMO, demo, [table], out=out, as_json=as_json, figures=figures)


def _conclude(found: Comparison) -> str:
    depth = found.depths[-1]
    best, *others = sorted(found.norms, key=lambda norm: -found.accuracy(norm, depth).mean)
    text = f"At depth {depth}, {best!r} has the highest accuracy." if others else ""
    if others and found.accuracy(best, depth).mean == found.accuracy(others[0], depth).mean:
        text = f"At depth {depth}, {best!r} and {others[0]!r} tie for the highest accuracy."
    elif others and (lead := found.lead(best, others[0], depth)).margin is None:
        text += " One seed cannot show whether that is chance."
    elif others:
        verdict = "is within" if lead.mean <= (lead.margin or 0) else "goes beyond"
        text += f" Its lead over {others[0]!r}, {lead:.3f}, {verdict} the noise of the seeds."
    if diverged := [run for run in found.runs if run.diverged]:
        text += (
            f" Training diverged in {len(diverged)} of {len(found.runs)} runs, first with "
            f"{diverged[0].norm!r} at depth {diverged[0].depth}."
        )
    return f"{text}\n{found.recommendation}".strip()
