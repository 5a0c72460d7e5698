"""The rows of a private CSV file, one by one. The header settles how they are read."""

import io
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import TextIO

from .cells import normalise_name

_SPACED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\n?')  # The header of R's write.table.


class Dialect:
    """The cells of RFC 4180, with one separator. Spaces may stand around the quotes."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self.filler = f' \t\n"\x1a\ufeff{separator}'
        inside, pad = r'(?:[^"]++|"")*+', "" if separator == " " else " *+"
        cell = rf'(?:{pad}"{inside}"{pad}|(?!{pad}")[^{separator}\n]*+)'
        self.whole = re.compile(rf"(?:{cell}[{separator}])*+{cell}\n?").fullmatch
        self.unfinished = re.compile(rf'(?:{cell}[{separator}])*+{pad}"{inside}').fullmatch
        self.before_fault = re.compile(rf"(?:{cell}[{separator}])*+").match
        self._cells = re.compile(
            rf'(?:{pad}"({inside})"{pad}|([^{separator}]*))[{separator}]'
        ).findall

    def split(self, row: str) -> list[str]:
        row = row.removesuffix("\n")
        if '"' not in row:
            return row.split(self.separator)
        cells = self._cells(row + self.separator)
        return [quoted.replace('""', '"') or bare for quoted, bare in cells]

    def plain_lines(self, *, multiline: bool) -> str:
        """A pattern, for Arrow, of whole rows whose quotes it reads as `split` does."""
        mark = f"\\x{ord(self.separator):02x}"
        quoted = '"(?:[^"]|"")*"' if multiline else r'"(?:[^"\n]|"")*"'
        pad = "" if self.separator == " " else " *"
        cell = rf'(?:{quoted}|{pad}(?:[^" \n{mark}][^\n{mark}]*)?)'
        return rf"^(?:{cell}[\n{mark}])*$"


def read_header(
    file: TextIO, names: Sequence[Hashable], first_line: int
) -> tuple[Dialect, list[str], int]:
    """The dialect, the header and its last line. It is the first row from `first_line` on.

    Searching further could take a private row for the header.
    """
    wanted = {normalise_name(str(name)) for name in names}
    line, number = "", 0
    for number, line in enumerate(iter(file.readline, ""), 1):
        if number >= first_line and line.strip(' \t\n",;|\ufeff'):
            break
    else:
        line = ""
    dialects = list(map(Dialect, " " if _SPACED_NAMES.fullmatch(line) else ",\t;|"))
    if opened := [
        dialect for dialect in dialects if dialect.unfinished(line) and dialect.separator in line
    ]:
        rest = _rest_of_row([file], opened[0])
        line, number = line + "".join(rest), number + len(rest)
    readings = [(dialect, dialect.split(line)) for dialect in dialects]
    dialect, cells = max(
        readings,
        key=lambda reading: (len(wanted & set(map(normalise_name, reading[1]))), len(reading[1])),
    )
    return dialect, [cell.strip() for cell in cells], number


def rows_of(text: str, dialect: Dialect, more: TextIO) -> Iterator[tuple[int, str, bool]]:
    """Each row's number of lines, its text, and whether its quotes are in order.

    The last row may go on in `more`. A quote that never closes properly costs only its own line.
    """
    lines = io.StringIO(text)
    for line in iter(lines.readline, ""):
        if '"' not in line or dialect.whole(line):
            yield 1, line, True
        else:
            rest = _rest_of_row([lines, more], dialect) if dialect.unfinished(line) else []
            yield 1 + len(rest), line + "".join(rest), bool(rest)


def _rest_of_row(sources: Sequence[TextIO], dialect: Dialect) -> list[str]:
    """The further lines of a quoted cell. If it never closes properly, they stay unread."""
    counts, line = [], ""
    for source in sources:
        start, count = source.tell(), 0
        while (line := source.readline()) and dialect.unfinished(f'"{line}'):
            count += 1
        source.seek(start)
        counts.append((source, count + bool(line)))
        if line:
            break
    if not dialect.whole(f'"{line}'):
        return []
    return [source.readline() for source, count in counts for _ in range(count)]
