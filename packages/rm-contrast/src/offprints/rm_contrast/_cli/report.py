"""What the commands print and save."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._math.word_diff import align, runs
from .._method import tables
from .._method.compare import Contrast
from .._method.distances import Distances
from .._method.html import write_report
from .._method.result import FORMAT as EXPLAIN
from .._method.result import Explanation, stored_explanation, stored_rewrite
from .._method.rewrite import Rewrite

COMPARE = Format("rm-contrast/compare", 2, ("offprints-rm-contrast",))
DEMO = Format("rm-contrast/demo", 2, ("offprints-rm-contrast",))


def report_explanation(
    result: Explanation,
    minimal: Sequence[Rewrite],
    distances: Mapping[str, Distances],
    *,
    out: Path | None,
    as_json: bool,
) -> None:
    """The result of `explain`."""
    data = stored_explanation(result) | {
        "distances": distances,
        "minimal": list(map(stored_rewrite, minimal)),
    }
    printed = [
        f"{result.model}: {tables.overview(result)}\n",
        *tables.effect_tables(result),
        tables.coverage_table(result, distances),
        *map(one_line, minimal),
        tables.sides_tau(result),
    ]
    page = partial(write_report, result, minimal=minimal, distances=distances)
    finish(EXPLAIN, data, printed, out=out, as_json=as_json, files={"explain.html": page})


def report_contrast(
    contrast: Contrast, max_rise: float | None, *, out: Path | None, as_json: bool
) -> None:
    """The result of `compare`."""
    verdict = None if max_rise is None else contrast.verdict(max_rise)
    notes = [] if max_rise is None else [tables.verdict_sentence(contrast, max_rise)]
    data = summary_of(contrast) | {"max_rise": max_rise, "verdict": verdict}
    files = {"compare.html": partial(write_report, contrast, notes=notes)}
    finish(
        COMPARE, data, [_contrast_table(contrast), *notes], out=out, as_json=as_json, files=files
    )


def report_demo(
    contrast: Contrast, minimal: Sequence[Rewrite], conclusion: str, out: Path | None, as_json: bool
) -> None:
    """The result of `demo`."""
    data = summary_of(contrast) | {
        "minimal": list(map(stored_rewrite, minimal)),
        "conclusion": conclusion,
    }
    printed = [_contrast_table(contrast), *map(one_line, minimal), conclusion]
    page = partial(write_report, contrast, minimal=minimal, notes=[conclusion])
    finish(DEMO, data, printed, out=out, as_json=as_json, files={"demo.html": page})


def summary_of(contrast: Contrast) -> dict[str, Any]:
    """A contrast as it is stored."""
    fields = {name: value for name, value in vars(contrast).items() if name != "pairs"}
    return fields | {"representative": contrast.representative and contrast.representative.index}


def one_line(rewrite: Rewrite) -> str:
    """A minimal counterfactual, as only its edits."""
    steps, edits = align(rewrite.original, rewrite.text), []
    for positions in (positions for changed, positions in runs(steps) if changed):
        for sign, part in (("-", "old"), ("+", "new")):
            if words := " ".join(getattr(steps[at], part) for at in positions).split():
                edits.append(f"{sign}{' '.join(words)!r}")
    listed = " ".join(edits)
    return (
        f"Enough to flip comparison {rewrite.preference.index} ({rewrite.attribute}, "
        f"{rewrite.side}): {listed[:150]}{'...' if listed[150:] else ''}"
    )


def _contrast_table(contrast: Contrast) -> Table:
    table = tables.change_table(contrast)
    title = "From {} to {}. ".format(*contrast.models) + table.title
    return replace(table, title=title, footer=tables.agreement(contrast))
