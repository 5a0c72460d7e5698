"""From the commands' flags and table to the arguments of `check`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.records import column_name

from .._adapters.load import Ensemble, load
from .._adapters.rows import Rows, are_real_names
from .._math.forest import Array, Column
from .._method.config import Solver
from .._method.domain import Domain
from .._method.groups import with_groups
from .options import QuestionOptions

_MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")  # As pandas reads a CSV.


class FileRows(Rows):
    """The rows of a table in a file."""

    def __init__(self, path: Path) -> None:
        self.source, self.names = str(path), None
        self._numbers: dict[int, Array] = {}
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self._has_nulls = suffix in (".parquet", ".json", ".jsonl", ".ndjson")

    def places(self, names: Sequence[str]) -> list[int]:
        """Read the file only now, as the model's names tell its header from a title above it."""
        from offprints.shared.io.records.columns import read_columns  # Only tables need PyArrow.

        if self.names is None:
            required = list(map(column_name, names)) if are_real_names(names) else []
            self._file = read_columns(self.source, required=required)
            self.names, self.width = self._file.names, len(self._file.names)
        return super().places(names)

    def dtype(self, at: int) -> str:
        """A file's columns have no type."""
        return ""

    def labels(self, at: int) -> list[Any]:
        """A column's cells, with "" for an empty one."""
        return self._cells(at, str.strip)

    def labels_as_written(self, at: int) -> list[Any]:
        """The same, with the spaces around them."""
        return self._cells(at, str)

    def _cells(self, at: int, read: Callable[[str], Any]) -> list[Any]:
        indices, texts = self._file.categories(self._file.names[at])
        return np.array(list(map(read, texts)), object)[indices[:, 0]].tolist()

    def _comparable(self, column: Column, at: int) -> list[Any]:
        """A column's cells, as the model spells its categories."""
        if not column.labels or not column.has_text_labels:
            return super()._comparable(column, at)
        known = dict.fromkeys(str(label) for label in column.labels if label is not None)
        alike = defaultdict(list)
        for label in known:
            alike[_bare(label)].append(label)
        missing = None if None in column.labels else ""  # An encoder tells None from NaN.

        def read(text: str) -> str | None:
            if text in known:
                return text
            if len(matches := alike[_bare(text)]) == 1:
                return matches[0]
            text = text.strip()
            is_word = text in _MISSING_WORDS and not self._has_nulls
            return missing if is_word or not text else text

        return self._cells(at, read)

    def numbers(self, at: int) -> Array:
        """A column of numbers, however they are written."""
        if at not in self._numbers:
            self._numbers[at] = self._file.numbers(self._file.names[at])
        return self._numbers[at]

    def given_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """The model's own, as the reader of tables does not keep a header's spelling."""
        return tuple(names)


def _bare(label: str) -> str:
    """A label without what saving a table may drop: spaces around it, and a code's first zeros."""
    label = label.strip()
    return (label.lstrip("0") or "0") if label.isdecimal() else label


def read_inputs(
    model: Path, features: Sequence[str], options: QuestionOptions
) -> tuple[Ensemble, list[int], dict[str, Any]]:
    """The model, the features, and the keyword arguments of `check`, `audit` and `export`."""
    if options.within_data and not options.data:
        raise InputError("--within-data needs the rows. Give them with --data.")
    rows = FileRows(options.data) if options.data else None
    ensemble = load(model, missing=options.missing, rows=rows)
    tested = columns_named(ensemble, features)
    domain = Domain(
        one_hot=[columns_named(ensemble, [group]) for group in options.one_hot],
        at_most_one=[columns_named(ensemble, [group]) for group in options.at_most_one],
    )
    bounds, integers = {}, []
    if rows and options.within_data:
        bounds, integers = _within(ensemble, rows.matrix(ensemble._forest), domain, tested)
    for text in options.bounds:
        name, ends = _bounds(text)
        bounds |= dict.fromkeys(columns_named(ensemble, [name]), ends)
    integers += columns_named(ensemble, options.integers)
    arguments = {
        "gap": options.gap,
        "threshold": options.threshold,
        "difference": options.difference,
        "classes": options.classes or None,
        "allow_missing": options.allow_missing,
        "domain": replace(domain, bounds=bounds, integers=integers),
        "rows": rows,
        "solver": Solver(
            options.solver, options.encoding, options.precision, not options.no_shortcuts
        ),
    }
    return ensemble, tested, arguments


def columns_named(ensemble: Ensemble, words: Sequence[str]) -> list[int]:
    """Each word is a name, an index, a pattern with *, or several of those with commas between."""
    names, columns = ensemble.features, []
    for word in words:
        for part in [word] if word in names else word.split(","):
            pattern = part.replace("[", "[[]").replace("?", "[?]")
            matches = [at for at, name in enumerate(names) if fnmatchcase(name, pattern)]
            columns += matches or ensemble._columns([int(part) if part.isdecimal() else part])
    return columns


def _within(
    ensemble: Ensemble, rows: Array, domain: Domain, tested: list[int]
) -> tuple[dict[int, Any], list[int]]:
    """The bounds of the rows' numeric columns, and which of those hold only whole numbers.

    A feature under test keeps its whole range if the rows hold one value. Without any, all are.
    """
    grouped = with_groups(ensemble, domain, rows)
    varied = set(tested or range(rows.shape[1]))
    for group in (*grouped.one_hot, *grouped.at_most_one):
        if not varied.isdisjoint(columns := ensemble._columns(group)):
            varied |= set(columns)
    bounds, integers = {}, []
    for index, (column, values) in enumerate(zip(ensemble._forest.columns, rows.T, strict=True)):
        values = np.unique(values[np.isfinite(values)])
        if len(values) > (index in varied) and not column.levels:
            bounds[index] = float(values[0]), float(values[-1])
            if (values == values.round()).all():
                integers.append(index)
    return bounds, integers


def _bounds(text: str) -> tuple[str, Any]:
    name, _, span = text.rpartition("=")
    if not name or not span:
        raise InputError(f"--bounds has {text!r}. Write it like age=18:90, income=0: or sex=F,M.")
    try:
        low, high = (float(end) if end else None for end in span.split(":"))
    except ValueError:
        return name, span.split(",")
    return name, (low, high)
