"""What the commands print and save."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._method.gate import Verdict
from .html import write_report
from .plot import draw
from .views import View, escape_invisible


def report(
    name: str,
    about: Mapping[str, Any],
    data: Mapping[str, Any],
    view: View,
    *,
    out: Path | None,
    as_json: bool,
) -> None:
    """Save a command's result, and print its tables or its JSON."""
    conclusion = " ".join(table.footer for table in view.tables if table.footer)
    title = escape_invisible(f"prefmanip {name}: {about['model']}")
    tables = list(map(_escaped, view.tables))
    finish(
        _format(name),
        {**about, **data, "conclusion": conclusion},
        _printed(title, tables, view.verdict),
        out=out,
        as_json=as_json,
        figures={f"{name}.png": partial(draw, view.drawn)},
        files={f"{name}.html": partial(write_report, title, tables, view)},
    )


def _printed(title: str, tables: list[Table], verdict: Verdict | None) -> Iterator[Table | str]:
    yield f"{title}. Each ± is a 95% interval over queries.\n"
    for table in tables:
        yield replace(table, footer=f"{table.footer}\n") if table.footer else table
    if verdict is not None:
        yield "\n".join([f"Gate: {verdict.outcome}.", *map(escape_invisible, verdict.reasons)])


def _escaped(table: Table) -> Table:
    rows = [[escape_invisible(str(cell)) for cell in row] for row in table.rows]
    header = list(map(escape_invisible, table.header))
    return replace(table, header=header, rows=rows, footer=escape_invisible(table.footer))


def _format(name: str) -> Format:
    return Format(f"prefmanip/{name}", 1, ["offprints-prefmanip"])
