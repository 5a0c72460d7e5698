"""Rows from delimited text, whatever its separator and whatever stands above its header."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError

_SEPARATORS = ",\t;|"
_HEADER_LINES = 50  # How far down a header is looked for.


def column_name(name: str) -> str:
    """A column's name without its case and spacing."""
    return "_".join(name.lstrip("\ufeff").lower().split())


def table_rows(text: str, path: Path, required: Sequence[str]) -> Iterator[tuple[str, dict]]:
    """Each row below the header, with the line on which it starts."""
    lines = io.StringIO(text).readlines()
    start, separator = _find_header(lines, required)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Spaces after a separator are dropped only if the header shows them to be this file's habit.
    spaced = f"{separator} " in lines[start]
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=spaced, strict=True)

    header: list[str] = []
    line = start + 1
    try:
        for cells in reader:
            names = [column_name(cell) for cell in cells]
            if not header:
                header = names
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{path}, line {line}: two columns are named {twice[0]!r}.")
            elif any(names) and names != header:  # Joined files repeat their header.
                if any(names[len(header) :]):
                    raise InputError(
                        f"{path}, line {line}: there are {len(cells)} cells under {len(header)} "
                        f"columns. Put double quotes around text that holds {separator!r}."
                    )
                row = dict(zip(header, cells + [None] * len(header), strict=False))
                row.pop("", None)
                yield f"line {line}", row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote is not closed properly ({error}). "
            'Inside quoted text, write a quote as "".'
        ) from error


def _find_header(lines: list[str], required: Sequence[str]) -> tuple[int, str]:
    """The first line and separator that give the most required names, and then the most cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, separator = candidate
        names = [column_name(cell.strip(' "\n')) for cell in lines[index].split(separator)]
        return len(set(required) & set(names)), -index, len(names)

    filled = [index for index, line in enumerate(lines[:_HEADER_LINES]) if line.strip()] or [0]
    return max(((index, separator) for index in filled for separator in _SEPARATORS), key=merit)
