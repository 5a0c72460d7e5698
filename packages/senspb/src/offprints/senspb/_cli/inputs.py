"""From the commands' flags and table to the arguments of `check`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, column_name, column_numbers, read_records

from .._adapters.load import Ensemble
from .._adapters.rows import has_feature_names, levels_of
from .._math.forest import Array, Column
from .._method.config import Solver
from .._method.domain import Domain
from .options import QuestionOptions


def check_arguments(ensemble: Ensemble, options: QuestionOptions) -> dict[str, Any]:
    """The keyword arguments that `check`, `audit` and `export` share, and `rows`."""
    if options.within_data and not options.data:
        raise InputError("--within-data needs the rows. Give them with --data.")
    rows = read_rows(ensemble, options.data) if options.data else None
    bounds, integers = (
        _within(ensemble, rows) if rows is not None and options.within_data else ({}, [])
    )
    for text in options.bounds:
        name, ends = _bounds(text)
        bounds |= dict.fromkeys(columns_named(ensemble, [name]), ends)
    domain = Domain(
        bounds=bounds,
        integers=integers + columns_named(ensemble, options.integers),
        one_hot=[columns_named(ensemble, [group]) for group in options.one_hot],
        at_most_one=[columns_named(ensemble, [group]) for group in options.at_most_one],
    )
    return {
        "gap": options.gap,
        "threshold": options.threshold,
        "classes": options.classes or None,
        "allow_missing": options.allow_missing,
        "domain": domain,
        "rows": rows,
        "solver": Solver(
            options.solver, options.encoding, options.precision, not options.no_shortcuts
        ),
    }


def columns_named(ensemble: Ensemble, words: Sequence[str]) -> list[int]:
    """Each word is a name, an index, a pattern with *, or several of those with commas between."""
    names, columns = ensemble.features, []
    for word in words:
        for part in [word] if word in names else word.split(","):
            pattern = part.replace("[", "[[]").replace("?", "[?]")
            matches = [at for at, name in enumerate(names) if fnmatchcase(name, pattern)]
            columns += matches or ensemble._columns([int(part) if part.isdecimal() else part])
    return columns


def read_rows(ensemble: Ensemble, path: Path) -> Array:
    """A table's rows, in the model's order of columns."""
    columns = ensemble._forest.columns
    names = [column_name(column.name) for column in columns]
    records = read_records(path, required=names if has_feature_names(ensemble) else [])
    if not set(names) <= set(records[0].fields):
        if len(records[0].fields) != len(names):
            raise InputError(
                f"{path}: it has {len(records[0].fields)} columns, and the model {len(names)} "
                f"without names. Keep only those, in order, or head them {names[0]} and so on."
            )
        names = list(records[0].fields)
    pairs = zip(columns, names, strict=True)
    return np.column_stack([_values(records, column, name) for column, name in pairs])


def _values(records: list[Record], column: Column, name: str) -> list[float]:
    if not column.labels:
        return column_numbers(records, name)
    if not any(isinstance(label, str) for label in column.labels):
        return levels_of(column, column_numbers(records, name))
    return levels_of(column, (str(record.fields.get(name)).strip() for record in records))


def _within(ensemble: Ensemble, rows: Array) -> tuple[dict[int, Any], list[int]]:
    """The bounds of the rows' numeric columns, and which of those hold only whole numbers."""
    bounds, integers = {}, []
    for index, (column, values) in enumerate(zip(ensemble._forest.columns, rows.T, strict=True)):
        if len(values := values[np.isfinite(values)]) and not column.levels:
            bounds[index] = float(values.min()), float(values.max())
            if (values == values.round()).all():
                integers.append(index)
    return bounds, integers


def _bounds(text: str) -> tuple[str, tuple[float | None, float | None]]:
    name, _, span = text.rpartition("=")
    try:
        low, high = (float(end) if end else None for end in span.split(":"))
    except ValueError:
        name = ""
    if not name:
        raise InputError(f"--bounds has {text!r}. Write it like age=18:90, or income=0: .")
    return name, (low, high)
