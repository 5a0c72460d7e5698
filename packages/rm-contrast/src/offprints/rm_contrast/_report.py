"""What the commands print and save."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import print_json, print_table
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from . import _tables as tables
from ._compare import Contrast
from ._distances import Distances
from ._explanation import FORMAT as EXPLAIN
from ._explanation import Explanation, entry_of, stored
from ._files import outputs
from ._page import write_report
from ._rewrite import Rewrite
from ._words import align, runs

COMPARE = Format("rm-contrast/compare", 1, ("offprints-rm-contrast",))
DEMO = Format("rm-contrast/demo", 1, ("offprints-rm-contrast",))


def report_explanation(
    result: Explanation,
    minimal: Sequence[Rewrite],
    distances: Mapping[str, Distances],
    *,
    out: Path | None,
    as_json: bool,
) -> None:
    """The result of `explain`."""
    data = stored(result) | {"distances": distances, "minimal": list(map(entry_of, minimal))}
    if _deliver(EXPLAIN, data, result, out, as_json, minimal=minimal, distances=distances):
        return
    print_table([], [], title=f"{result.model}: {tables.overview(result)}\n")
    for table in (*tables.effect_tables(result), tables.coverage_table(result, distances)):
        print_table(table.header, table.rows, title=table.title)
    print_table([], [], title="\n".join([*map(one_line, minimal), tables.sides_tau(result)]))


def report_contrast(
    contrast: Contrast, max_rise: float | None, *, out: Path | None, as_json: bool
) -> None:
    """The result of `compare`."""
    verdict = None if max_rise is None else contrast.verdict(max_rise)
    notes = [] if max_rise is None else [tables.ruling(contrast, max_rise)]
    data = summary_of(contrast) | {"max_rise": max_rise, "verdict": verdict}
    if not _deliver(COMPARE, data, contrast, out, as_json, notes=notes):
        _print_contrast(contrast, notes)


def report_demo(
    contrast: Contrast, minimal: Sequence[Rewrite], conclusion: str, out: Path | None, as_json: bool
) -> None:
    """The result of `demo`."""
    data = summary_of(contrast) | {
        "minimal": list(map(entry_of, minimal)),
        "conclusion": conclusion,
    }
    if not _deliver(DEMO, data, contrast, out, as_json, minimal=minimal, notes=[conclusion]):
        _print_contrast(contrast, [*map(one_line, minimal), conclusion])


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


def _deliver(
    kind: Format, data: object, result: Any, out: Path | None, as_json: bool, **page: Any
) -> bool:
    """Save the result and print it as JSON, as asked. Say whether it was printed."""
    if out:
        file, report = outputs(out, kind)
        kind.write(file, data)
        write_report(result, report, **page)
        note(f"The report is {report}.")
    if as_json:
        print_json(kind.document(data))
    return as_json


def _print_contrast(contrast: Contrast, notes: Sequence[str]) -> None:
    table = tables.change_table(contrast)
    title = "From {} to {}. ".format(*contrast.models) + table.title
    footer = "\n".join([tables.agreement(contrast), *notes])
    print_table(table.header, table.rows, title=title, footer=footer)
