"""Stream a private CSV file, in pieces. Arrow parses those that it reads as `csv_rows` does.

The shared reader finds the decimal mark and rows of totals from all rows. That would let one
person's row change what becomes of the others. Here each row stands alone.
"""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from offprints.shared.errors import InputError
from offprints.shared.io.records.chunks import pc

from .batch import SILENTLY, Batch, Reading, find_columns
from .csv_rows import Dialect, read_header, rows_of
from .other_rows import other_rows

_PIECE = 2**21  # Characters that are parsed at once, for each 64 columns.
_MOST_LINES_ADDED = 100  # To a piece that may end inside a cell.


def csv_batches(path: Path, names: Sequence[Hashable], reading: Reading) -> Iterator[Batch]:
    """The named columns of a file, a batch at a time."""
    with _open(path) as file:
        dialect, header, line = read_header(file, names, reading.header_line)
        if "\0" in "".join(header):  # UTF-16 without its mark, or UTF-32. The header is public.
            raise _not_utf8(path)
        if not any(header):
            raise InputError(f"{path}: there is no header. Check the file, and the header's line.")
        if len(header) == 1 and reading.decimal == ",":
            dialect = Dialect(";")
        header = ["", *header] if reading.row_names else header
        try:
            places = find_columns(names, header, f"{path}, line {line}")
        except InputError as error:
            raise InputError(f"{error} Below a title, give the header's line.") from None
        table, name_at = (
            _Table(path, dialect, header, reading),
            dict(zip(places, names, strict=True)),
        )
        for _ in range(reading.header_rows - 1):
            line += sum(height for height, _, _ in rows_of(file.readline(), dialect, file))
        while text := table.read_piece(file):
            columns, where, lines = table.in_bulk(text, line) or table.by_row(text, line, file)
            line += lines
            if columns and len(columns[0]):
                blank, repeats, labelled = other_rows(columns, header, dialect.filler)
                yield Batch(
                    {name: columns[place] for name, place in zip(names, places, strict=True)},
                    where,
                    skipped=blank + repeats if len(header) > 1 else blank,
                    titles=repeats,
                    decimals="." if dialect.separator == "," else ".,",
                    labelled={row: name_at.get(place) for row, place in labelled.items()},
                )


# All columns as Arrow's strings, each row's place for messages, and the number of lines used.
_Parsed = tuple[list[Any], Callable[[int], str], int]


@dataclass(frozen=True)
class _Table:
    """Parses the pieces of one file. `before` is the number of lines above a piece."""

    path: Path
    dialect: Dialect
    header: list[str]
    reading: Reading

    @property
    def _is_multiline(self) -> bool:
        return self.reading.multiline or not self.reading.refuses

    def read_piece(self, file: TextIO) -> str:
        """Some whole lines. Where a piece ends changes the speed, and never the rows."""
        lines = [file.read(_PIECE * (1 + len(self.header) // 64)), file.readline()]
        if self._is_multiline and any('"' in line for line in lines):
            quotes = sum(line.count('"') for line in lines)
            while quotes % 2 and len(lines) < _MOST_LINES_ADDED:
                lines.append(file.readline())
                quotes += lines[-1].count('"')
        return "".join(lines)

    def in_bulk(self, text: str, before: int) -> _Parsed | None:
        """None if a row is ragged, or if Arrow could read the text in another way."""
        if "\0" in text or text.startswith("\ufeff"):
            return None
        data, has_quotes = (text if text.endswith("\n") else f"{text}\n").encode(), '"' in text
        pattern = self.dialect.plain_lines(multiline=self._is_multiline)
        if has_quotes and not _matches(data, pattern):
            return None
        numbered = list(map(str, range(len(self.header))))
        try:
            parsed = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    column_names=numbered, use_threads=False, block_size=len(data) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.separator,
                    quote_char='"' if has_quotes else False,
                    newlines_in_values=has_quotes,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbered, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        lines = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        columns = [column for batch in parsed.combine_chunks().to_batches() for column in batch]
        return columns, partial(self._find_row, text, before), int(lines)

    def by_row(self, text: str, before: int, file: TextIO) -> _Parsed:
        """Broken rows are refused or left out. The last row may take more lines from the file."""
        rows, numbers, line, width = [], [], before + 1, len(self.header)
        for height, row, is_whole in rows_of(text, self.dialect, file):
            number, line = line, line + height
            if is_whole and not row.strip(self.dialect.filler):
                continue
            cells = self.dialect.split(row) if is_whole else []
            if self.reading.refuses and (problem := self._problem(row, cells)):
                raise InputError(f"{self._line(number)}: {problem}")
            if is_whole and not any(map(str.strip, cells[width:])):
                rows.append(cells[:width] + [""] * (width - len(cells)))
                numbers.append(number)
        columns = [pa.array(cells, pa.large_string()) for cells in zip(*rows, strict=True)]
        return columns, lambda row: self._line(numbers[row]), line - before - 1

    def _problem(self, row: str, cells: list[str]) -> str | None:
        """What is wrong with a row's form. It has no cells if its quotes are out of order."""
        if not cells:
            sound = self.dialect.before_fault(row)
            place = len(self.dialect.split(sound[0] if sound else "")) - 1
            return (
                f"a quote in {self._column(place)} does not close at the cell's end. Remove it, or "
                f"leave such rows out {SILENTLY}."
            )
        if not self._is_multiline and "\n" in row.removesuffix("\n"):
            place = next(place for place, cell in enumerate(cells) if "\n" in cell)
            return (
                f"its cell in {self._column(place)} has a line break, so a stray quote may have "
                "joined several rows. Remove it or, if the cell is right, set `multiline` "
                "(--multiline)."
            )
        if len(cells) < len(self.header):
            return (
                f"it ends before {self._column(len(cells))}. Complete or delete it, or count the "
                f"missing cells as no {SILENTLY}."
            )
        if len(cells) > len(self.header):
            return (
                f"it has cells beyond {self._column(len(self.header) - 1)}, the header's last. "
                "Quote the cell that holds a separator or, for R's write.table, set `row_names` "
                "(--row-names)."
            )
        return None

    def _column(self, place: int) -> str:
        title = self.header[place] if place < len(self.header) else ""
        return f"the column {title!r:.60}" if title else f"column {place + 1}"

    def _line(self, number: int) -> str:
        return f"{self.path}, line {number}"

    def _find_row(self, text: str, before: int, wanted: int) -> str:
        """The place of one of Arrow's rows. It skips empty lines."""
        line, numbers = before + 1, []
        for height, row, _ in rows_of(text, self.dialect, io.StringIO()):
            numbers += [line] if row != "\n" else []
            line += height
        return self._line(numbers[wanted])


def _matches(data: bytes, pattern: str) -> bool:
    """Match bytes with Arrow's regular expressions, many times faster than Python's."""
    buffers = [None, pa.py_buffer(np.array([0, len(data)], dtype=np.int64)), pa.py_buffer(data)]
    text = pa.Array.from_buffers(pa.large_binary(), 1, buffers)
    return pc.match_substring_regex(text, pattern)[0].as_py()


@contextmanager
def _open(path: Path) -> Generator[TextIO]:
    """Open a file, which may be gzipped, as UTF-8, or as UTF-16 if it has a byte order mark.

    `open_text` would leak: it refuses a NUL, which one person can put into a valid file, and its
    error names the line.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with opener(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            yield file
    except UnicodeError:  # These hold private bytes, so no traceback may show them.
        raise _not_utf8(path) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path}: this is no whole gzip file. Fetch it again.") from None


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.")
