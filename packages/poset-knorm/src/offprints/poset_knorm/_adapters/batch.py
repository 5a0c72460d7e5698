"""Some rows of the private data, and the matching of its columns by name."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offprints.shared.errors import InputError

from .cells import normalise_name

_CELLS = 200_000  # In memory at once.


@dataclass(frozen=True)
class Batch:
    """Some consecutive rows, held by column.

    Attributes:
        columns: The cells under each name that was asked for.
        numbers: Each row's line or position, for the messages of `strict`.
        counted_as: What those numbers are: "row", or "survey.csv, line".
        broken: The rows whose cells cannot be told apart. They are left out.
        decimals: The marks that are decimal in 1.234 and 1,234, unless the user says otherwise.
        labelled: The rows of a file that have the form of totals: a label such as "Total", and then
            only numbers. Each has the name of its label's column, or None if that is not read.
    """

    columns: dict[Hashable, Any]
    numbers: Sequence[int]
    counted_as: str = "row"
    broken: Sequence[int] = ()
    decimals: str = "."
    labelled: Mapping[int, Hashable] = field(default_factory=dict)


def batch_rows(width: int) -> int:
    """How many rows of this width make a batch."""
    return max(1000, _CELLS // width)


def find_columns(names: Sequence[Hashable], header: Sequence[Hashable], where: str) -> list[int]:
    """Each name's place in the header. The error shows no cell, as a header may be missing."""
    exact: dict[Hashable, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for place, title in enumerate(header):
        exact.setdefault(title, []).append(place)
        loose.setdefault(normalise_name(str(title)), []).append(place)
    places = []
    for name in names:
        found = exact.get(name) or loose.get(normalise_name(str(name)), [])
        if not found:
            raise InputError(
                f"{where}: there is no column {name!r}. Add or rename it, or correct the name."
            )
        if len(found) > 1:
            raise InputError(f"{where}: two columns are named {name!r}. Keep one.")
        places.append(found[0])
    return places
