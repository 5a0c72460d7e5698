"""What the commands print and save."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import can_plot, check_out, print_json, print_table
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.io.html import write_page
from offprints.shared.progress import note

from ._views import Table, View


def check_free(out: Path | None, name: str) -> None:
    """Refuse a folder that cannot be written, or in which a file of another's would be replaced."""
    check_out(out)
    if out and (result := out / f"{name}.json").exists():
        _format(name).read(result)
    elif out:
        for path in filter(Path.exists, (out / f"{name}.png", out / f"{name}.html")):
            raise InputError(f"{path} would be replaced. Move it, or choose another --out.")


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
    conclusion = " ".join(filter(None, (each.conclusion for each in view.tables)))
    stored = {**about, **data, "conclusion": conclusion}
    title = visible(f"prefmanip {name}: {about['model']}")
    tables = list(map(_visible_table, view.tables))
    if out:
        _format(name).write(out / f"{name}.json", stored)
        _write_page(out / f"{name}.html", title, tables, view, _draw(view, out / f"{name}.png"))
        note(f"Saved in {out}.")
    if as_json:
        return print_json(_format(name).document(stored))
    print_table([], [], title=f"{title}. Each ± is a 95% interval over queries.\n")
    for each in tables:
        footer = each.conclusion and f"{each.conclusion}\n"
        print_table(each.header, each.rows, title=each.title, footer=footer)
    if view.verdict:
        lines = [f"Gate: {view.verdict.outcome}.", *map(visible, view.verdict.reasons)]
        print_table([], [], footer="\n".join(lines))


def visible(text: str) -> str:
    """Characters that would hide, or would steer a terminal, as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _visible_table(table: Table) -> Table:
    rows = [list(map(visible, row)) for row in table.rows]
    header = list(map(visible, table.header))
    return replace(table, header=header, rows=rows, conclusion=visible(table.conclusion))


def _format(name: str) -> Format:
    return Format(f"prefmanip/{name}", 1, ["offprints-prefmanip"])


def _draw(view: View, path: Path) -> str | None:
    """Save the figure, and give it in base64."""
    path.unlink(missing_ok=True)
    if not can_plot("prefmanip"):
        return None
    from ._plot import draw

    draw(view.drawn, path)
    return base64.b64encode(path.read_bytes()).decode()


def _write_page(path: Path, title: str, tables: list[Table], view: View, png: str | None) -> None:
    template = (files("offprints.prefmanip") / "templates" / "report.html").read_text("utf-8")
    context = {"tables": tables, "verdict": view.verdict, "listings": view.listings or {}}
    write_page(path, template, title=title, png=png, visible=visible, **context)
