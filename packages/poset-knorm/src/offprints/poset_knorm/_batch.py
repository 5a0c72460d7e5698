"""Some rows of the private data, and the matching of its columns by name."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError

from ._cells import plain

_CELLS = 200_000  # In memory at once.


@dataclass(frozen=True)
class Batch:
    """Rows, as columns.

    Attributes:
        columns: The cells under each name that was asked for.
        numbers: Each row's line or position, for the messages of `strict`.
        counted_as: What those numbers are: "row", or "survey.csv, line".
        broken: The rows whose cells cannot be told apart. They are left out.
        decimals: The marks that are decimal in 1.234 and 1,234, unless the user says otherwise.
    """

    columns: dict[Hashable, Any]
    numbers: Sequence[int]
    counted_as: str = "row"
    broken: Sequence[int] = ()
    decimals: str = "."


def batch_rows(width: int) -> int:
    return max(1000, _CELLS // width)


def find_columns(names: Sequence[Hashable], header: Sequence[Hashable], where: str) -> list[int]:
    """Each name's place in the header. The error shows no cell, as a header may be missing."""
    exact: dict[Hashable, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for place, own in enumerate(header):
        exact.setdefault(own, []).append(place)
        loose.setdefault(plain(str(own)), []).append(place)
    places = []
    for name in names:
        found = exact.get(name) or loose.get(plain(str(name)), [])
        if not found:
            raise InputError(
                f"{where}: there is no column {name!r}. Add or rename it, or correct the name."
            )
        if len(found) > 1:
            raise InputError(f"{where}: two columns are named {name!r}. Keep one.")
        places.append(found[0])
    return places
