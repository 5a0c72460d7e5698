"""Choose the reader for a file, and check that its records have the columns asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ._json import json_rows
from ._table import column_name, table_rows
from ._text import read_text

_TABLES = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Record:
    """One row of a user's file.

    Attributes:
        where: Its place, for messages: "pairs.csv, line 3".
        fields: Its values, under lower-case names with underscores for spaces. Those of delimited
            text are strings, or None where the row ends early.
    """

    where: str
    fields: dict[str, Any]


def read_records(path: Path | str, *, required: Sequence[str]) -> list[Record]:
    """Read a file's rows, or say in one line what is wrong and where.

    Args:
        path: A file whose suffix gives its kind.
        required: The columns that every row must have, in lower case. They also tell a table's
            header from the title rows above it.
    """
    path = Path(path)
    records = []
    for place, row in _rows(path, required):
        where = f"{path}, {place}"
        if not isinstance(row, dict):
            raise InputError(
                f"{where}: found {row!r:.40}, where an object with named values belongs."
            )
        fields = {column_name(name): value for name, value in row.items()}
        if len(fields) < len(row):
            raise InputError(f"{where}: two names differ only in case or spacing. Keep one.")
        if missing := [name for name in required if name not in fields]:
            raise InputError(
                f"{where}: there is no column {missing[0]!r}, only "
                f"{', '.join(map(repr, fields)):.200}. Add or rename it."
            )
        records.append(Record(where, fields))
    if not records:
        needs = f" It needs the columns {', '.join(required)}." if required else ""
        raise InputError(f"{path}: there are no rows.{needs}")
    return records


def _rows(path: Path, required: Sequence[str]) -> Iterable[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix not in _TABLES + _JSON:
        raise InputError(
            f"{path}: this kind of file is not read. Use CSV, TSV, JSON, JSONL or Parquet."
        )
    text = read_text(path)
    if not text.strip():
        return []
    if suffix in _JSON or text.lstrip().startswith(('{"', "[{")):
        return json_rows(text, path, set(required))
    return table_rows(text, path, required)


def _parquet_rows(path: Path) -> list[tuple[str, Any]]:
    if find_spec("pyarrow") is None:
        raise InputError(f"{path}: Parquet needs pyarrow. Run: pip install pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path}: this cannot be read as Parquet ({first_line(error)})."
        ) from error
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]
