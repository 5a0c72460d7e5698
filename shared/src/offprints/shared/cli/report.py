"""How every command ends: save the result, draw it, and then print a table or JSON."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import missing_extra
from ..io.formats import Format, to_json
from ..progress import escape_controls, note

Writers = Mapping[str, Callable[[Path], object]]  # From a file's name to what writes it.


@dataclass(frozen=True)
class Table:
    """Rows between two paragraphs. Cells are plain text, never markup."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    footer: str = ""


def finish(
    kind: Format,
    data: object,
    tables: Iterable[Table | str],
    *,
    out: Path | None,
    as_json: bool,
    figures: Writers | None = None,
    files: Writers | None = None,
    is_saved: bool = False,
    plot_modules: Sequence[str] = ("matplotlib",),
) -> None:
    """End a command. Nothing is printed until everything is saved.

    Args:
        kind: The result's format. "sahara/check" is saved as `check.json`.
        data: The result.
        tables: What is printed without `as_json`: tables and paragraphs. A generator runs only
            then, and after saving.
        out: The folder to save in, if any.
        as_json: Print the result as JSON.
        figures: Drawn into `out`, if the package's extra `plot` is installed.
        files: Any others, such as an HTML report. They are written after the figures.
        is_saved: The job has stored the result itself, as a long one does, and its tables say
            where.
        plot_modules: What the figures import from that extra.
    """
    if out is not None:
        package, _, name = kind.name.partition("/")
        if not is_saved:
            kind.write(out / f"{name}.json", data)
        draw_figures(out, figures or {}, package=package, plot_modules=plot_modules)
        for file, write in (files or {}).items():
            write(out / file)
        if not is_saved:
            note(f"Saved in {out}.")
    if as_json:
        print_json(kind.document(data))
    else:
        print_tables(tables)


def draw_figures(
    out: Path, figures: Writers, *, package: str, plot_modules: Sequence[str] = ("matplotlib",)
) -> None:
    """Draw each figure, or say how to get the extra `plot`. No earlier result's figure is left."""
    missing = (missing_extra(module, package=package, extra="plot") for module in plot_modules)
    advice = next(filter(None, missing), None) if figures else None
    if advice:
        note(f"There is no figure, as {advice}")
    for file, draw in figures.items():
        if advice:
            (out / file).unlink(missing_ok=True)
        else:
            draw(out / file)


def print_json(value: object) -> None:
    """Write the result of `--json`."""
    sys.stdout.write(f"{to_json(value)}\n")


def print_tables(tables: Iterable[Table | str]) -> None:
    """Write tables and paragraphs to stdout. A table without a header is only its paragraphs."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable

    width = None if sys.stdout.isatty() else 120
    console = Console(markup=False, highlight=False, emoji=False, width=width)

    def write(part: object, *, soft_wrap: bool = False) -> None:
        with console.capture() as capture:  # Rich itself would exit with 1 on a closed pipe.
            console.print(part, soft_wrap=soft_wrap)
        sys.stdout.write(capture.get())

    def print_paragraph(text: str) -> None:
        if text:
            write(escape_controls(text), soft_wrap=not console.is_terminal)

    for table in tables:
        if isinstance(table, str):
            print_paragraph(table)
            continue
        print_paragraph(table.title)
        if table.header:
            grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
            for index, name in enumerate(map(escape_controls, table.header)):
                cells = (cell for row in table.rows for cell in row[index : index + 1])
                is_text = not index or any(len(str(cell)) > 40 for cell in cells)
                grid.add_column(name, justify="left" if is_text else "right", overflow="fold")
            for row in table.rows:
                grid.add_row(*map(escape_controls, row))
            write(grid)
        print_paragraph(table.footer)
