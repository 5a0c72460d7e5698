"""The HTML report of an audit or the demo."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from PIL import Image

from offprints.shared.cli.report import Table
from offprints.shared.io.html import write_page
from offprints.shared.io.images import data_uri

Card = tuple[Sequence[str], Sequence[Image.Image]]  # A search's table row, and its pictures.


def write_report(
    path: Path,
    *,
    title: str,
    conclusion: str,
    table: Table,
    cards: Sequence[Card],
    total: int,
    chart: Path | None = None,
) -> None:
    """Write one page with its pictures inside. `total` counts the searches, shown or not."""
    chart_uri = None
    if chart:
        with Image.open(chart) as picture:
            chart_uri = data_uri(picture)
    write_page(
        path,
        (files("offprints.gsbak._cli") / "report.html").read_text("utf-8"),
        title=title,
        conclusion=conclusion,
        summary=(table.header, table.rows),
        chart=chart_uri,
        cards=[(row, list(map(data_uri, pictures))) for row, pictures in cards],
        total=total,
    )
