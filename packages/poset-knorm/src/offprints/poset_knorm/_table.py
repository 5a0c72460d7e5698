"""Stream a private CSV file.

A usual reader guesses the encoding and the decimal mark from all rows, and stops at a bad one. Both
would let one person's row change what becomes of the others. Here the header settles how the file
is read, and each row stands alone.
"""

import codecs
import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

from offprints.shared.errors import InputError

from ._batch import Batch, batch_rows, find_columns
from ._cells import plain

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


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
        try:
            places = find_columns(names, header, f"{path}, line {line}")
        except InputError as error:
            raise InputError(f"{error} Below a title, give the header's line.") from None
        if len(header) == 1 and decimal == ",":
            dialect = _Dialect(";")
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
            )


def _open(path: Path) -> TextIO:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path.")
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: records are read from CSV or TSV. Save them as one of those.")
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return path.open(encoding="utf-32", errors="replace")
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return path.open(encoding="utf-16", errors="replace")
    if start[:2].count(0) == 1:  # UTF-16 without its mark.
        return path.open(encoding="utf-16-le" if start[0] else "utf-16-be", errors="replace")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _mended(text: str) -> str:
    """What is not UTF-8 is taken for Windows-1252, which is Excel's plain CSV."""
    if text.isascii() or not _NOT_UTF8.search(text):
        return text
    return text.encode(errors="surrogateescape").decode("cp1252", errors="replace")


def _read_header(
    file: TextIO, names: Sequence[Hashable], first_line: int
) -> tuple[_Dialect, list[str], int]:
    """The first row from that line on. Searching further could take a private row for it."""
    wanted = {plain(str(name)) for name in names}
    dialects = [_Dialect(separator) for separator in ",\t;|"]
    line, number = "", 0
    for number, line in enumerate(iter(file.readline, ""), 1):
        if number >= first_line and line.strip(' \t\n",;|\ufeff'):
            break
    else:
        line = ""
    if opened := [own for own in dialects if own.unfinished(line) and own.separator in line]:
        rest = _rest_of_row(file, opened[0])
        line, number = line + "".join(rest), number + len(rest)
    readings = [(dialect, dialect.split(_mended(line))) for dialect in dialects]
    dialect, cells = max(
        readings, key=lambda own: (len(wanted & set(map(plain, own[1]))), len(own[1]))
    )
    return dialect, [cell.strip() for cell in cells], number


def _rows(
    file: TextIO, dialect: _Dialect, header: list[str], number: int
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line, and its cells. A broken row has None."""
    width, names = len(header), list(map(plain, header))
    for line in iter(file.readline, ""):
        start = number = number + 1
        if '"' in line and not dialect.whole(line):
            if not (dialect.unfinished(line) and (rest := _rest_of_row(file, dialect))):
                yield start, None
                continue
            line, number = line + "".join(rest), number + len(rest)
        if not line.strip(dialect.filler):
            continue
        cells = dialect.split(_mended(line))
        if len(cells) > width and any(map(str.strip, cells[width:])):
            yield start, None
        elif cells[0].lstrip("\ufeff") != header[0] or list(map(plain, cells)) != names:
            yield start, cells + [""] * (width - len(cells))  # Joined files repeat their header.


def _rest_of_row(file: TextIO, dialect: _Dialect) -> list[str]:
    """The further lines of a quoted cell. If it never closes properly, they stay unread."""
    start, count = file.tell(), 0
    while (line := file.readline()) and dialect.unfinished(f'"{line}'):
        count += 1
    file.seek(start)
    return [file.readline() for _ in range(count + 1)] if dialect.whole(f'"{line}') else []
