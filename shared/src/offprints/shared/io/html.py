"""One layout for HTML reports: a single file with no script, in which users' text stays text."""

from pathlib import Path

import jinja2

from .atomic import atomic_write


def write_page(path: Path, template: str, **context: object) -> None:
    """Render a Jinja template that extends "layout.html", and save the page whole.

    The layout takes a `title`, has the blocks `style` and `body`, and offers the macro
    `table(header, rows)`.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("offprints.shared.io", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.from_string(template).render(**context)
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
