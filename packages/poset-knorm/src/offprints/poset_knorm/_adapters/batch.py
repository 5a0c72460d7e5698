"""Some rows of the private data, and the matching of its columns by name."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offprints.shared.errors import InputError

from .cells import normalise_name

SILENTLY = "with strict=False (--no-strict)"  # How messages name that option.


@dataclass(frozen=True)
class Reading:
    """How the records are read. `Mechanism.load` describes the options."""

    decimal: str | None = None
    header_line: int = 1
    header_rows: int = 1
    row_names: bool = False
    multiline: bool = False
    strict: bool | None = None

    @property
    def refuses(self) -> bool:
        """Whether what cannot be read stops the run. If not, no error may depend on a value."""
        return self.strict is not False


@dataclass(frozen=True)
class Batch:
    """Some consecutive rows, held by column.

    Attributes:
        columns: The cells under each name that was asked for.
        where: A row's place, for messages: "row 7", or "survey.csv, line 9".
        skipped: The rows that are no records: blank, a header again, or silently left out.
        titles: The rows that are spelt like the header. In a lone column, that may be an answer.
        decimals: The marks that are decimal in 1.234 and 1,234, unless the user says otherwise.
        labelled: The rows that have the form of totals: a label such as "Total", and then only
            numbers. Each has the name of its label's column, or None if that is not read.
    """

    columns: dict[Hashable, Any]
    where: Callable[[int], str]
    skipped: Sequence[int] = ()
    titles: Sequence[int] = ()
    decimals: str = "."
    labelled: Mapping[int, Hashable] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def split(self, rows: int) -> Iterator["Batch"]:
        """The same rows, at most this many at a time."""
        for start in range(0, len(self), rows):
            own = range(start, start + rows)
            yield Batch(
                {name: cells[start : own.stop] for name, cells in self.columns.items()},
                lambda row, start=start: self.where(start + row),
                [row - start for row in self.skipped if row in own],
                [row - start for row in self.titles if row in own],
                self.decimals,
                {row - start: name for row, name in self.labelled.items() if row in own},
            )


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
