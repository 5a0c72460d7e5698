"""The HTML report."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from offprints.shared.cli.report import Table
from offprints.shared.io.html import write_page

from .views import View, escape_invisible


def write_report(title: str, tables: Sequence[Table], view: View, path: Path) -> None:
    """Write the page. If a figure of the same name lies beside it, that is embedded."""
    figure = path.with_suffix(".png")
    png = base64.b64encode(figure.read_bytes()).decode() if figure.exists() else None
    template = (files("offprints.prefmanip._cli") / "templates" / "report.html").read_text("utf-8")
    context = {"tables": tables, "verdict": view.verdict, "listings": view.listings or {}}
    write_page(path, template, title=title, png=png, escape_invisible=escape_invisible, **context)
