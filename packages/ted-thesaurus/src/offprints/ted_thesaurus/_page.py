"""A result as people read it: the same tables go to the terminal and into an HTML report."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.io.formats import Format
from offprints.shared.io.html import write_page
from offprints.shared.progress import note

from ._thesaurus import Thesaurus

_MOST_PRINTED = 25


@dataclass(frozen=True)
class Table:
    """Rows under a caption. With no rows, it is a paragraph."""

    caption: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()


@dataclass(frozen=True)
class Example:
    """Outputs for one prompt, by what was asked for."""

    heading: str
    prompt: str
    texts: Mapping[str, str]


@dataclass(frozen=True)
class Page:
    """All that a command shows. Only the HTML report has the maps and the examples."""

    title: str
    tables: Sequence[Table]
    maps: Sequence[tuple[str, Thesaurus]] = ()
    examples: Sequence[Example] = ()

    def deliver(self, kind: Format, data: object, out: Path | None, as_json: bool) -> None:
        """Save the result and its report if there is a folder, and print it."""
        if out:
            stem = out / kind.name.rpartition("/")[2]
            kind.write(stem.with_suffix(".json"), data)
            self._save(stem)
        if as_json:
            print_json(kind.document(data))
            return
        print_table([], [], title=self.title)
        for table in self.tables:
            hidden = len(table.rows[_MOST_PRINTED:])
            footer = f"{hidden} more are in --json and in the report." if hidden else ""
            header = table.header if table.rows else []
            print_table(header, table.rows[:_MOST_PRINTED], title=table.caption, footer=footer)

    def _save(self, stem: Path) -> None:
        image = None
        if self.maps and can_plot("ted-thesaurus"):
            from ._plot import draw_maps

            draw_maps(self.maps, stem.with_suffix(".png"))
            image = base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
        template = (files("offprints.ted_thesaurus") / "templates" / "report.html").read_text(
            "utf-8"
        )
        write_page(stem.with_suffix(".html"), template, title=self.title, page=self, image=image)
        note(f"The report is {stem.with_suffix('.html')}.")
