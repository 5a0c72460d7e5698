"""Stream a private CSV file.

The shared reader finds the decimal mark and rows of totals from all rows, and stops at a bad one.
Either would let one person's row change what becomes of the others. Here the header settles how the
file is read, and each row stands alone.
"""

import codecs
import re
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, islice
from pathlib import Path
from typing import TextIO

from offprints.shared.errors import InputError
from offprints.shared.io.records.totals import LABEL, NUMBER

from .batch import Batch, batch_rows, find_columns
from .cells import normalise_name

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_LABEL_OR_BLANK = re.compile(rf"\s*(?:{LABEL}[\s:.]*)?", re.IGNORECASE)
_NUMBER = re.compile(NUMBER)


class _Dialect:
    """The cells of RFC 4180, with one separator. Spaces may stand around the quotes."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self.filler = f' \t\n"\x1a\ufeff{separator}'
        inside = r'(?:[^"]++|"")*+'
        cell = rf'(?: *+"{inside}" *+|(?! *")[^{separator}\n]*+)'
        self.whole = re.compile(rf"(?:{cell}[{separator}])*+{cell}\n?").fullmatch
        self.unfinished = re.compile(rf'(?:{cell}[{separator}])*+ *+"{inside}').fullmatch
        self._cells = re.compile(rf'(?: *"({inside})" *|([^{separator}]*))[{separator}]').findall

    def split(self, row: str) -> list[str]:
        row = row.removesuffix("\n")
        if '"' not in row:
            return row.split(self.separator)
        cells = self._cells(row + self.separator)
        return [quoted.replace('""', '"') or bare for quoted, bare in cells]


def table_batches(
    path: Path, names: Sequence[Hashable], header_line: int, decimal: str | None
) -> Iterator[Batch]:
    """The named columns of a file, a batch at a time."""
    with _open(path) as file:
        dialect, header, line = _read_header(file, names, header_line)
        if "\0" in "".join(header):  # UTF-16 without its mark, or UTF-32. The header is public.
            raise _not_utf8(path)
        try:
            places = find_columns(names, header, f"{path}, line {line}")
        except InputError as error:
            raise InputError(f"{error} Below a title, give the header's line.") from None
        if len(header) == 1 and decimal == ",":
            dialect = _Dialect(";")
        name_at = dict(zip(places, names, strict=True))
        rows = _rows(file, dialect, header, line)
        while batch := list(islice(rows, batch_rows(len(header)))):
            blank = [""] * len(header)
            columns = list(zip(*[cells or blank for _, cells in batch], strict=False))
            yield Batch(
                {name: columns[place] for name, place in zip(names, places, strict=True)},
                [number for number, _ in batch],
                counted_as=f"{path}, line",
                broken=[index for index, (_, cells) in enumerate(batch) if cells is None],
                decimals="." if dialect.separator == "," else ".,",
                labelled={row: name_at.get(place) for row, place in _totals_labels(columns)},
            )


@contextmanager
def _open(path: Path) -> Generator[TextIO]:
    """Open a file as UTF-8, or as UTF-16 if it has a byte order mark.

    `open_text` would leak: it refuses a NUL, which one person can put into a valid file, and its
    error names the line.
    """
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path.")
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: records are read from CSV or TSV. Save them as one of those.")
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            yield file
    except UnicodeError:  # It holds private bytes, so no traceback may show it.
        raise _not_utf8(path) from None


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.")


def _totals_labels(columns: Sequence[Sequence[str]]) -> Iterator[tuple[int, int]]:
    """The row and column of each label like "Total" that starts a row, before only numbers."""
    # The first cell rules out nearly all rows, so the others are read only where it does not.
    for row in compress(range(len(columns[0])), map(_LABEL_OR_BLANK.fullmatch, columns[0])):
        filled = ((place, cells[row]) for place, cells in enumerate(columns) if cells[row].strip())
        place, first = next(filled, (0, ""))
        if first and _LABEL_OR_BLANK.fullmatch(first) and all(_is_wordless(c) for _, c in filled):
            yield row, place


def _is_wordless(cell: str) -> bool:
    return not any(map(str.isalpha, cell)) or bool(_NUMBER.fullmatch(cell))


def _read_header(
    file: TextIO, names: Sequence[Hashable], first_line: int
) -> tuple[_Dialect, list[str], int]:
    """The dialect, the header and its last line. It is the first row from `first_line` on.

    Searching further could take a private row for the header.
    """
    wanted = {normalise_name(str(name)) for name in names}
    dialects = [_Dialect(separator) for separator in ",\t;|"]
    line, number = "", 0
    for number, line in enumerate(iter(file.readline, ""), 1):
        if number >= first_line and line.strip(' \t\n",;|\ufeff'):
            break
    else:
        line = ""
    if opened := [
        dialect for dialect in dialects if dialect.unfinished(line) and dialect.separator in line
    ]:
        rest = _rest_of_row(file, opened[0])
        line, number = line + "".join(rest), number + len(rest)
    readings = [(dialect, dialect.split(line)) for dialect in dialects]
    dialect, cells = max(
        readings,
        key=lambda reading: (len(wanted & set(map(normalise_name, reading[1]))), len(reading[1])),
    )
    return dialect, [cell.strip() for cell in cells], number


def _rows(
    file: TextIO, dialect: _Dialect, header: list[str], number: int
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line, and its cells. A broken row has None."""
    width, names = len(header), list(map(normalise_name, header))
    for line in iter(file.readline, ""):
        start = number = number + 1
        if '"' in line and not dialect.whole(line):
            if not (dialect.unfinished(line) and (rest := _rest_of_row(file, dialect))):
                yield start, None
                continue
            line, number = line + "".join(rest), number + len(rest)
        if not line.strip(dialect.filler):
            continue
        cells = dialect.split(line)
        if len(cells) > width and any(map(str.strip, cells[width:])):
            yield start, None
        elif cells[0].lstrip("\ufeff") != header[0] or list(map(normalise_name, cells)) != names:
            yield start, cells + [""] * (width - len(cells))  # Joined files repeat their header.


def _rest_of_row(file: TextIO, dialect: _Dialect) -> list[str]:
    """The further lines of a quoted cell. If it never closes properly, they stay unread."""
    start, count = file.tell(), 0
    while (line := file.readline()) and dialect.unfinished(f'"{line}'):
        count += 1
    file.seek(start)
    return [file.readline() for _ in range(count + 1)] if dialect.whole(f'"{line}') else []
