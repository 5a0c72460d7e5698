"""Choose the reader for a file, and give its rows one at a time."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError, first_line
from ..text import TextReader, content_suffix, is_pipe, open_text, read_text, source_name
from .csv_rows import CsvTable
from .json_rows import json_rows
from .record import Layouts, Record, column_name, no_rows, to_record

_TABLES = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")


def iter_records(
    path: Path | str, *, required: Sequence[str] = (), layouts: Layouts = ()
) -> Iterator[Record]:
    """Read a file's rows as they come, or say in one line what is wrong and where.

    Only a file that is one JSON document is held in memory whole.

    Args:
        path: A file whose suffix gives its kind, perhaps gzipped; or a pipe; or "-" for stdin.
        required: The columns that every row must have, in lower case. They also tell a table's
            header from the title rows above it.
        layouts: If the columns may be any of several sets: those sets, to find the header by.
    """
    path, record = Path(path), None
    for where, row in _rows(path, layouts or [required]):
        yield (record := to_record(row, where, required))
    if record is None:
        raise no_rows(source_name(path), required or next(iter(layouts), ()))


def read_records(
    path: Path | str, *, required: Sequence[str], layouts: Layouts = ()
) -> list[Record]:
    """All the rows of `iter_records`."""
    return list(iter_records(path, required=required, layouts=layouts))


def read_column(path: Path, name: str) -> list[Record]:
    """The rows of a file with the column `name`, or the lines of a .txt as such rows.

    Lines lose their outer spaces. Blank ones are skipped, as is any that only names the column.
    """
    if content_suffix(path) != ".txt":
        return read_records(path, required=[name])
    # Joined files bring a byte order mark and a header each.
    lines = (line.strip().lstrip("\ufeff").strip() for line in read_text(path).split("\n"))
    records = [
        Record(f"{path}, line {number}", {name: line})
        for number, line in enumerate(lines, 1)
        if line and column_name(line) != name
    ]
    if not records:
        raise InputError(f"{path}: the file has no {name}. Write one a line.")
    return records


def is_parquet(path: Path) -> bool:
    """Whether a file is Parquet and not text. Any other kind is refused."""
    if content_suffix(path) in _TABLES + _JSON or is_pipe(path):
        return False
    if path.suffix.lower() != ".parquet":
        raise InputError(
            f"{path}: this kind of file is not read. Use CSV, TSV, JSON, JSONL or Parquet."
        )
    return True


def is_json(path: Path, reader: TextReader) -> bool:
    """Whether text is JSON, by its suffix or its first line. Blank lines before it are used up."""
    first = reader.peek()
    starts = ("{", "[{") if is_pipe(path) else ('{"', "[{")
    return not first or content_suffix(path) in _JSON or first.lstrip().startswith(starts)


def parquet_batches(path: Path, size: int, columns: list[str] | None = None) -> Iterator[Any]:
    """A Parquet file as Arrow record batches of so many rows."""
    if find_spec("pyarrow") is None:
        raise InputError(f"{path}: Parquet needs pyarrow. Run: pip install pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        if path.is_dir():  # A data set in parts, as Spark writes it.
            yield from pyarrow.parquet.read_table(path, columns=columns).to_batches(size)
        else:
            # By default it would read ahead, and keep the whole file in memory.
            with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                yield from file.iter_batches(size, columns=columns)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path}: this cannot be read as Parquet ({first_line(error)})."
        ) from error


def _rows(path: Path, layouts: Layouts) -> Iterator[tuple[str, object]]:
    if is_parquet(path):
        rows = (row for batch in parquet_batches(path, 256) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        return
    with open_text(path) as reader:
        if is_json(path, reader):
            for unit, number, row in json_rows(reader, path, layouts):
                yield f"{reader.name}, {unit} {number}", row
            return
        table = CsvTable(reader, layouts)
        for line, row in chain(table.rows(), table.last_rows()):
            yield f"{reader.name}, line {line}", row
