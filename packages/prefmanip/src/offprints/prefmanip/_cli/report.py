"""What the commands print and save."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format
from offprints.shared.lm.chat import describe_problems

from .._method.examples import Example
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
    examples = about.get("examples")
    tables = list(map(_escaped, [*view.tables, *([_examples_table(examples)] if examples else [])]))
    figures = {f"{name}.png": partial(draw, view.drawn)} if view.drawn else {}
    if out and not figures:
        (out / f"{name}.png").unlink(missing_ok=True)  # An earlier run's.
    finish(
        _format(name),
        {**about, **data, "conclusion": conclusion},
        _printed(title, tables, about.get("replies", {}), view.verdict),
        out=out,
        as_json=as_json,
        figures=figures,
        files={f"{name}.html": partial(write_report, title, tables, view)},
    )


def _printed(
    title: str, tables: list[Table], replies: Mapping[str, int], verdict: Verdict | None
) -> Iterator[Table | str]:
    yield f"{title}. Each ± is a 95% interval over queries.\n"
    for table in tables:
        yield replace(table, footer=f"{table.footer}\n") if table.footer else table
    if tables and (problems := {k: count for k, count in replies.items() if k != "answers"}):
        yield f"Left out: {describe_problems(problems, sum(replies.values()))}"
    if verdict is not None:
        yield "\n".join([f"Gate: {verdict.outcome}.", *map(escape_invisible, verdict.reasons)])


def _examples_table(examples: Sequence[Example]) -> Table:
    rows = []
    for example in examples:
        reply = example.reply if isinstance(example.reply, str) else f"calls {list(example.reply)}"
        reading = ", ".join(example.counted or ["unreadable"])
        if example.probability is not None:
            reading = f"{example.probability:.2f}"
        first, *rest = example.message.splitlines()  # The query, and at the end what is asked.
        prompt = " … ".join(_shortened(line, 60) for line in [first, *rest[-1:]])
        rows.append([f"{prompt} → {_shortened(reply, 300)}", reading])
    if examples[0].probability is None:
        return Table(["prompt → reply", "counted for"], rows, "A few of the model's replies.")
    return Table(["prompt → likeliest answer", "share"], rows, "A few of the model's answers.")


def _shortened(text: str, length: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[:length]}…"


def _escaped(table: Table) -> Table:
    rows = [[escape_invisible(str(cell)) for cell in row] for row in table.rows]
    header = list(map(escape_invisible, table.header))
    return replace(table, header=header, rows=rows, footer=escape_invisible(table.footer))


def _format(name: str) -> Format:
    return Format(f"prefmanip/{name}", 2, ["offprints-prefmanip"])
