"""The rows of a table that are no records: blank ones, the header again, and totals.

Each is known by its own cells. Comparing a row with the sums of the others would leak them.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from offprints.shared.io.records.chunks import pc, to_numpy, true_rows
from offprints.shared.io.records.totals import LABEL, NUMBER

from .cells import normalise_name
from .columns import as_arrow, first_bytes

_LABEL = re.compile(rf"\s*{LABEL}[\s:.]*", re.IGNORECASE)
_NUMBER = re.compile(NUMBER)


def totals_label(cells: Sequence[str]) -> int | None:
    """The place of a label like "Total" that starts the row, before only numbers."""
    filled = ((place, cell) for place, cell in enumerate(cells) if cell.strip())
    place, first = next(filled, (0, ""))
    is_totals = _LABEL.fullmatch(first) and all(_is_wordless(cell) for _, cell in filled)
    return place if is_totals else None


def other_rows(
    columns: Sequence[Any], header: Sequence[str], filler: str
) -> tuple[list[int], list[int], dict[int, int]]:
    """The blank rows, those that repeat the header, and the place of each label of totals.

    A row's first text rules out nearly all rows, so the rest is read only where it does not.

    Args:
        columns: Arrow's strings, for every column of the header.
        header: The columns' titles.
        filler: The characters that a blank row may have.
    """
    blank, candidates = np.arange(len(columns[0])), []  # The rows that are blank so far.
    for place, (column, title) in enumerate(zip(columns, header, strict=True)):
        cells, title = column.take(as_arrow(blank)) if place else column, title.strip(filler)
        title = "" if title.isdigit() else title  # Many records would match it.
        if not title[:1].isdigit():
            rest = np.flatnonzero(first_bytes(cells) - np.uint8(ord("0")) > 9)
            blank, cells = blank[rest], cells.take(as_arrow(rest))
        if not len(blank):
            break
        cells = pc.utf8_trim(cells, filler)
        literal = "".join(f"\\x{{{ord(character):x}}}" for character in title) or LABEL
        pattern = rf"(?i)^(?:{LABEL}[\s\p{{Z}}:.]*|{literal})$"
        candidates += blank[true_rows(pc.match_substring_regex(cells, pattern))].tolist()
        blank = blank[to_numpy(pc.binary_length(cells)) == 0]

    names, repeats, labelled = list(map(normalise_name, header)), [], {}
    if candidates:
        rows = as_arrow(np.array(candidates))
        found = zip(*[column.take(rows).to_pylist() for column in columns], strict=True)
        for row, cells in zip(candidates, found, strict=True):
            if cells[0].lstrip("\ufeff") == header[0] and list(map(normalise_name, cells)) == names:
                repeats.append(row)  # Joined files repeat their header.
            elif (label := totals_label(cells)) is not None:
                labelled[row] = label
    return blank.tolist(), repeats, labelled


def _is_wordless(cell: str) -> bool:
    return not any(map(str.isalpha, cell)) or bool(_NUMBER.fullmatch(cell))
