"""A result as Markdown, for a pull request."""

import re
from collections.abc import Iterable
from pathlib import Path

from offprints.shared.cli.report import Table
from offprints.shared.io.atomic import atomic_write
from offprints.shared.progress import escape_controls

_HEADINGS = {0: "passed", 1: "failed", 3: "undecided"}


def write_summary(path: Path, *, exit_code: int, tables: Iterable[Table]) -> None:
    """Save what a command prints, under a heading with its outcome."""
    blocks = [f"## bsa-audit {path.stem}: {_HEADINGS[exit_code]}"]
    for table in tables:
        blocks += _paragraphs(table.title)
        if table.header:
            rule = "| :-- |" + " --: |" * (len(table.header) - 1)
            blocks.append("\n".join([_row(table.header), rule, *map(_row, table.rows)]))
        blocks += _paragraphs(table.footer)
    with atomic_write(path) as draft:
        draft.write_text("\n\n".join(blocks) + "\n", encoding="utf-8", errors="replace")


def _paragraphs(text: str) -> list[str]:
    return [_escaped(line) for line in text.splitlines() if line.strip()]


def _row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


def _escaped(value: object) -> str:
    """Text that is no markup. A zero-width space keeps it from mentioning or linking anything."""
    text = re.sub(r"[\\`*_\[\]<>|~&#$]", r"\\\g<0>", " ".join(escape_controls(value).split()))
    return re.sub(r"[@#]|:(?=//)|\bwww(?=\.)", r"\g<0>&#8203;", text)
