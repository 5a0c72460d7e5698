"""A table in chunks of columns. Arrow parses those that are regular.

A chunk with anything else in it, such as a blank or ragged row or a row of totals, goes through
the reader of rows. So both readers give the same values and the same errors.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.json
from numpy.typing import NDArray

from ..text import TextReader, open_text
from .csv_rows import CsvTable
from .json_rows import json_rows, parse_values, starts_with_whole_value
from .record import check_required, column_name, to_record
from .rows import is_json, is_parquet, parquet_batches
from .totals import LABEL, NUMBER

pc: Any = pyarrow.compute  # Its functions are made at run time, unseen by type checkers.

CHUNK_CHARACTERS = 2**20
_CHUNK_ROWS = 2**16


@dataclass(frozen=True)
class Chunk:
    """Some consecutive records.

    Attributes:
        unit: What `places` counts: "line", "row" or "record".
        places: Where each record starts, from 1.
        columns: By name, an Arrow array of strings or numbers, or a list of any values.
    """

    unit: str
    places: NDArray[np.int64]
    columns: Mapping[str, Any]


def read_chunks(path: Path, required: Sequence[str]) -> Iterator[Chunk]:
    """The records that `iter_records` gives, in chunks."""
    if is_parquet(path):
        yield from _parquet_chunks(path, required)
        return
    with open_text(path) as reader:
        if is_json(path, reader):
            yield from _json_chunks(reader, path, required)
        else:
            yield from _csv_chunks(reader, required)


def to_numpy(values: Any) -> NDArray[Any]:
    """An Arrow array of numbers without nulls. Arrow's own method would import pandas."""
    return np.from_dlpack(values)


def true_rows(mask: Any) -> NDArray[np.int64]:
    """The indices at which an Arrow array of booleans is true."""
    return to_numpy(pc.indices_nonzero(mask)).astype(np.int64)


def plain_numbers(texts: Any, marks: str) -> tuple[NDArray[np.int64] | slice, NDArray[np.float64]]:
    """The rows of Arrow strings that are digits with at most one of `marks`, and their values."""
    if "." in marks:
        try:
            # Failing is slow, so a few cells are tried first.
            pc.cast(texts[:16], pa.float64())
            return slice(None), to_numpy(pc.cast(texts, pa.float64()))
        except pa.ArrowInvalid:
            pass
    is_plain = pc.match_substring_regex(texts, f"^{NUMBER.replace('[.,]', f'[{marks}]')}$")
    plain = pc.replace_substring(pc.ascii_trim(texts.filter(is_plain), " "), ",", ".")
    return true_rows(is_plain), to_numpy(pc.cast(plain, pa.float64()))


def _csv_chunks(reader: TextReader, required: Sequence[str]) -> Iterator[Chunk]:
    table = CsvTable(reader, [required])
    irregular = _irregular_line(table)
    size = CHUNK_CHARACTERS * max(1, len(table.header) // 64)
    while (first_line := reader.line) and (text := reader.read(size)):
        chunk = None if table.totals.held else _parse_csv(text, first_line, table, irregular)
        if chunk is None:
            end = first_line + text.count("\n") + (not text.endswith("\n"))
            reader.unread(text)
            rows = (("line", line, row) for line, row in table.rows(before_line=end))
            yield from _chunks_of_rows(rows, reader.name, required)
        else:
            check_required(chunk.columns, required, f"{reader.name}, line {first_line}")
            yield chunk
    rows = (("line", line, row) for line, row in table.last_rows())
    yield from _chunks_of_rows(rows, reader.name, required)


def _irregular_line(table: CsvTable) -> str:
    """A pattern for any line that may be blank, a repeated header or a row of totals."""
    filler = rf'(?:[\t\v\f\x1c-\x1f\x85\p{{Z}}\x{{feff}}"]|{re.escape(table.separator)})'
    first_name = next(filter(None, table.header), "")
    header = r"[_\s\p{Z}]+".join(rf"\Q{word}\E" for word in first_name.split("_"))
    return rf"(?im)^{filler}*(?:\n|(?:{LABEL}|{header})(?:{filler}|[:.\n]))"


def _parse_csv(text: str, first_line: int, table: CsvTable, irregular: str) -> Chunk | None:
    """Whole lines as a chunk, or None if Arrow could read them otherwise than the `csv` module."""
    data = pa.py_buffer((text if text.endswith("\n") else f"{text}\n").encode())
    has_quotes = '"' in text
    if _search(data, irregular) or "\ufeff" in text or (has_quotes and table.is_spaced):
        return None
    numbered = list(map(str, range(len(table.header))))
    try:
        if has_quotes:  # Arrow takes a misplaced quote, or an unclosed one, without a word.
            deque(table.parse(io.StringIO(text)), maxlen=0)
        parsed = pyarrow.csv.read_csv(
            data,
            pyarrow.csv.ReadOptions(column_names=numbered, use_threads=False, block_size=len(data)),
            pyarrow.csv.ParseOptions(delimiter=table.separator, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
        )
    except (csv.Error, pa.ArrowInvalid):
        return None
    columns = [column.combine_chunks() for column in parsed.columns]
    if table.is_spaced:
        columns = [pc.ascii_ltrim(column, " ") for column in columns]

    heights = np.ones(len(parsed), dtype=np.int64)
    if has_quotes:
        heights += sum(to_numpy(pc.count_substring(column, "\n")) for column in columns)
    lines = first_line + heights.cumsum() - heights
    _add_to_totals(table, columns, int(lines[-1]))
    named = {name: column for name, column in zip(table.header, columns, strict=True) if name}
    return Chunk("line", lines, named)


def _search(data: Any, pattern: str) -> bool:
    """Search UTF-8 bytes with Arrow's regular expressions, many times faster than Python's."""
    offsets = pa.py_buffer(np.array([0, len(data)], dtype=np.int64))
    text = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, data])
    return pc.match_substring_regex(text, pattern)[0].as_py()


def _add_to_totals(table: CsvTable, columns: Sequence[Any], last_line: int) -> None:
    """Add all rows in bulk but the last, which may be the table's, and then has to be compared."""
    for column, sums in zip(columns, table.totals.columns, strict=True):
        _, values = plain_numbers(column[:-1], ".,")
        if len(values := values[np.isfinite(values)]):
            sums.add(len(values), float(values.sum()), float(np.abs(values).max()))
    table.totals.take_bulk((last_line, [column[-1].as_py() for column in columns]))


def _json_chunks(reader: TextReader, path: Path, required: Sequence[str]) -> Iterator[Chunk]:
    start = reader.read(CHUNK_CHARACTERS)
    reader.unread(start)
    if "\n" not in start.strip() or not starts_with_whole_value(reader):  # Perhaps one document.
        yield from _chunks_of_rows(json_rows(reader, path, [required]), reader.name, required)
        return
    while (first_line := reader.line) and (text := reader.read(CHUNK_CHARACTERS)):
        if chunk := _parse_json_lines(text, first_line, required):
            yield chunk
            continue
        lines = enumerate(io.StringIO(text), first_line)
        values = (
            value for number, line in lines for value in parse_values(line, reader.name, number)
        )
        yield from _chunks_of_rows((("line", *value) for value in values), reader.name, required)


def _parse_json_lines(text: str, first_line: int, required: Sequence[str]) -> Chunk | None:
    """Whole lines as a chunk, if each is an object with the same strings and numbers."""
    data = pa.py_buffer(text.encode())
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    if _search(data, r"(?m)^[^{]|[^}]\n|[\[{][^\n]*\{|\["):  # Not one flat object a line.
        return None
    try:
        parsed = pyarrow.json.read_json(pa.BufferReader(data), options)
    except pa.ArrowException:
        return None
    columns = {
        column_name(name): column.combine_chunks()
        for name, column in zip(parsed.column_names, parsed.columns, strict=True)
    }
    if len(columns) < parsed.num_columns or not set(required) <= set(columns):
        return None
    if not all(map(_is_plain, columns.values())):
        return None
    return Chunk("line", first_line + np.arange(len(parsed)), columns)


def _parquet_chunks(path: Path, required: Sequence[str]) -> Iterator[Chunk]:
    first = 1
    for batch in parquet_batches(path, _CHUNK_ROWS):
        values = [column if _is_plain(column) else column.to_pylist() for column in batch.columns]
        columns = dict(zip(batch.schema.names, values, strict=True))
        named = to_record(columns, f"{path}, row {first}", required).fields
        yield Chunk("row", first + np.arange(len(batch)), named)
        first += len(batch)


def _is_plain(column: Any) -> bool:
    """Whether an Arrow array is strings or numbers, none of them missing."""
    kind = column.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
    return (is_text or is_number) and not column.null_count


def _chunks_of_rows(
    rows: Iterable[tuple[str, int, object]], source: str, required: Sequence[str]
) -> Iterator[Chunk]:
    checked = (
        (unit, place, to_record(row, f"{source}, {unit} {place}", required).fields)
        for unit, place, row in rows
    )
    while batch := list(islice(checked, _CHUNK_ROWS)):
        units, places, records = zip(*batch, strict=True)
        names = dict.fromkeys(name for fields in records for name in fields)
        columns = {name: [fields.get(name) for fields in records] for name in names}
        yield Chunk(units[0], np.array(places), columns)
