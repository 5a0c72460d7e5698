"""Rows from delimited text, whatever its separator and whatever stands above its header."""

import csv
import math
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest

from ...errors import InputError
from ..text import TextReader
from .record import Layouts, column_name
from .totals import Row, Totals

_SEPARATORS = ",\t;|"
_HEADER_LINES = 50  # How far down a header is looked for.


class CsvTable:
    """Finds a table's header at once, and reads its rows on request: `rows`, then `last_rows`.

    Attributes:
        header: The columns' names. One may be empty.
        is_spaced: The header has a space after a separator, so such spaces are dropped.
        totals: Has seen all rows so far.
    """

    def __init__(self, reader: TextReader, layouts: Layouts) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        self._reader = reader
        self.separator, self.is_spaced = _seek_header(reader, layouts)
        self.header_line, cells = next(self._cells(), (reader.line, []))
        self.header = [column_name(cell) for cell in cells]
        named = [name for name in self.header if name]
        if len(set(named)) < len(named):
            twice = next(name for name in named if named.count(name) > 1)
            raise InputError(
                f"{reader.name}, line {self.header_line}: two columns are named {twice!r}."
            )
        self.totals = Totals(reader.name, len(self.header))

    def rows(self, *, before_line: float = math.inf) -> Iterator[tuple[int, dict[str, str | None]]]:
        """Each row that starts before a line, with the line on which it starts."""
        width = len(self.header)
        for line, cells in self._cells(before_line):
            if _is_blank(cells) or self._is_header(cells):  # Joined files repeat their header.
                continue
            if not _is_blank(cells[width:]):
                raise InputError(
                    f"{self._reader.name}, line {line}: there are {len(cells)} cells under {width} "
                    f"columns. Put double quotes around text that holds {self.separator!r}."
                )
            yield from map(self._named, self.totals.take((line, cells[:width])))

    def last_rows(self) -> Iterator[tuple[int, dict[str, str | None]]]:
        """The records that were held back at the table's end, as they might have been totals."""
        return map(self._named, self.totals.end())

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Split lines into cells. A misplaced quote raises `csv.Error`."""
        spaced = self.is_spaced
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=spaced, strict=True)

    def _cells(self, before_line: float = math.inf) -> Iterator[tuple[int, list[str]]]:
        reader = self._reader
        parser, line = self.parse(reader), reader.line
        try:
            while line < before_line and (cells := next(parser, None)) is not None:
                yield line, cells
                line = reader.line
        except csv.Error as error:
            raise InputError(
                f"{reader.name}, line {line}: a quote is not closed properly ({error}). "
                'Inside quoted text, write a quote as "".'
            ) from error

    def _named(self, row: Row) -> tuple[int, dict[str, str | None]]:
        line, cells = row
        fields = dict(zip_longest(self.header, cells))
        fields.pop("", None)
        return line, fields

    def _is_header(self, cells: list[str]) -> bool:
        pairs = zip(cells, self.header, strict=False)
        return len(cells) == len(self.header) and all(column_name(a) == b for a, b in pairs)


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.lstrip("\ufeff").strip() for cell in cells)


def _seek_header(reader: TextReader, layouts: Layouts) -> tuple[str, bool]:
    """Skip the title rows. Give the separator, and whether a space follows it.

    The header is the first line with all the names of a layout, or else with the most of them.
    Nothing beyond such a line is read, since a pipe may not have more yet.
    """
    lines, best, separator, start = [], (-1, -1), ",", 0
    for line in islice(reader, _HEADER_LINES):
        lines.append(line)
        if not line.strip():
            continue
        merit, _, found = max((*_merit(line, mark, layouts), mark) for mark in _SEPARATORS)
        if merit > best:
            best, separator, start = merit, found, len(lines) - 1
        if best[0]:
            break
    reader.unread("".join(lines[start:]))
    return separator, f"{separator} " in lines[start]


def _merit(line: str, separator: str, layouts: Layouts) -> tuple[tuple[int, int], tuple[int, int]]:
    """Whether a layout is whole and how many of its names are there; and how to break a tie."""
    names = [column_name(cell.strip(' "\n')) for cell in line.split(separator)]
    counts = [(len(set(layout) & set(names)), len(set(layout))) for layout in layouts]
    merit = max((int(found == wanted), found) for found, wanted in counts)
    return merit, (len(names), -_SEPARATORS.index(separator))
