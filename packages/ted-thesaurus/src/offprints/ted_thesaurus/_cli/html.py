"""The HTML report, with the terminal's tables, the similarity map and example outputs."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from offprints.shared.cli.report import Table
from offprints.shared.io.html import write_page

from .._method.thesaurus import Thesaurus


@dataclass(frozen=True)
class Example:
    """Outputs for one prompt, by what was asked for."""

    heading: str
    prompt: str
    texts: Mapping[str, str]


@dataclass(frozen=True)
class Page:
    """All that a command shows. Only the HTML report has the maps, and every example."""

    title: str
    tables: Sequence[Table | str]
    maps: Sequence[tuple[str, Thesaurus]] = ()
    examples: Sequence[Example] = ()


def write_html(page: Page, path: Path) -> None:
    """Save the report as one file. It embeds the PNG of the same name, if the maps were drawn."""
    figure, image = path.with_suffix(".png"), None
    if page.maps and figure.exists():
        image = base64.b64encode(figure.read_bytes()).decode()
    template = files("offprints.ted_thesaurus._cli") / "templates" / "report.html"
    write_page(path, template.read_text("utf-8"), title=page.title, page=page, image=image)
