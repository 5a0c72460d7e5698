"""The commands' tables and files."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from ._compare import Comparison
from ._demo import DEPTH, DRAWS, WIDTH, Demo
from ._options import Recipe
from ._probe import Probe

_USED = ("offprints-graphnormv2", "torch", "torch-geometric")
_MOST_ROWS = 24


def report_probe(found: Probe, about: dict[str, Any], out: Path | None, *, as_json: bool) -> None:
    """A deep model's table shows the layers 1, 2, 4, 8, ... and the last."""
    layers = [
        {"name": name, **vars(own)} for name, own in zip(found.layers, found.measures, strict=True)
    ]
    if _store("probe", about | {"layers": layers}, found.draw, out, as_json=as_json):
        return
    count, last = len(layers), found.measures[-1]
    shown = [n for n in range(count) if count <= _MOST_ROWS or not n & (n + 1) or n == count - 1]
    verdict = (
        f"In the last layer, {last.share:.2g} of the features' squared size lies outside the "
        f"dominant eigenvector, and their rank is {last.rank:.3g}. A share near 0 is oversmoothing."
    )
    print_table(
        ["layer", "mu", "share", "rank", "energy"],
        [[found.layers[n], *(f"{v:.3g}" for v in vars(found.measures[n]).values())] for n in shown],
        title=f"{about['data']}: {about['nodes']:,} nodes, {about['features']:,} features"
        + f", means over {about['graphs']:,} graphs" * (about["graphs"] > 1),
        footer="The last layer's output is not finite." if math.isnan(last.mu) else verdict,
    )


def report_comparison(
    found: Comparison, data: Path, classes: int, recipe: Recipe, out: Path | None, *, as_json: bool
) -> None:
    """Accuracy by norm and depth, and whether the best norm at the greatest depth leads."""

    def draw(path: Path) -> None:
        from ._plot import draw_accuracies

        draw_accuracies({data.name: found}, path)

    conclusion = _conclude(found)
    result: dict[str, Any] = {"data": data, "classes": classes, "recipe": recipe}
    result |= {"conclusion": conclusion, "runs": found.runs}
    if not _store("compare", result, draw, out, as_json=as_json):
        seeds = len({run.seed for run in found.runs})
        print_table(
            ["norm", *(f"depth {depth}" for depth in found.depths)],
            [
                [n, *(f"{found.accuracy(n, depth):.3f}" for depth in found.depths)]
                for n in found.norms
            ],
            title=f"{data}: test accuracy on {classes} classes"
            + f", with 95% intervals over {seeds} seeds" * (seeds > 1),
            footer=conclusion,
        )


def report_demo(demo: Demo, out: Path | None, *, as_json: bool) -> None:
    """Each arm's share at three depths, and its rank at the last."""

    def draw(path: Path) -> None:
        from ._plot import draw_curves

        draw_curves(demo.curves, path)

    if not _store("demo", demo, draw, out, as_json=as_json):
        depths = (DEPTH // 16, DEPTH // 4, DEPTH)
        print_table(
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
    return text.strip()


def _store(
    name: str, result: object, draw: Callable[[Path], None], out: Path | None, *, as_json: bool
) -> bool:
    """Write the files and any JSON, and say whether that took the place of the table."""
    kind = Format(f"graphnormv2/{name}", 1, _USED)
    if out:
        kind.write(out / f"{name}.json", result)
        if can_plot("graphnormv2"):
            draw(out / f"{name}.png")
        note(f"Saved in {out}.")
    if as_json:
        print_json(kind.document(result))
    return as_json
