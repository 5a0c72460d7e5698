"""One row of a user's file, and how columns are named."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...errors import InputError

Layouts = Sequence[Sequence[str]]  # Sets of column names, any of which a file may have.


@dataclass(frozen=True)
class Record:
    """One row of a user's file.

    Attributes:
        where: Its place, for messages: "pairs.csv, line 3".
        fields: Its values, under lower-case names with underscores for spaces. Those of delimited
            text are strings, or None where the row ends early.
    """

    where: str
    fields: dict[str, Any]


@lru_cache(maxsize=4096)
def column_name(name: str) -> str:
    """A column's name without its case and spacing."""
    return "_".join(name.lstrip("\ufeff").lower().split())


def to_record(row: object, where: str, required: Sequence[str]) -> Record:
    """Normalise a row's names, and check that it has the required ones."""
    if not isinstance(row, dict):
        raise InputError(f"{where}: found {row!r:.40}, where an object with named values belongs.")
    fields = {column_name(str(name)): value for name, value in row.items()}
    if len(fields) < len(row):
        raise InputError(f"{where}: two names differ only in case or spacing. Keep one.")
    check_required(fields, required, where)
    return Record(where, fields)


def check_required(names: Collection[str], required: Sequence[str], where: str) -> None:
    """Refuse a row or header that lacks a column."""
    if missing := [name for name in required if name not in names]:
        raise InputError(
            f"{where}: there is no column {missing[0]!r}, only "
            f"{', '.join(map(repr, names)):.200}. Add or rename it."
        )


def no_rows(source: object, required: Sequence[str]) -> InputError:
    """The error for a file without a record."""
    needs = f" It needs the columns {', '.join(required)}." if required else ""
    return InputError(f"{source}: there are no rows.{needs}")
