"""The user's real rows: from an array, a DataFrame or a file to numbers in the model's order."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.records import column_name

from .._math.forest import Array, Column, Forest

logger = logging.getLogger(__name__)

LARGEST = float(np.finfo(np.float32).max)
MOST_CELLS = 500_000_000  # A sparse matrix is made dense.
_MISSING_LABELS = ("", "nan", "NaN", "NaT", "<NA>")  # Unless the model has such a category.


class Rows:
    """An array, a sparse matrix or a DataFrame, by column.

    Attributes:
        source: What messages call it.
        names: The columns' names, or None for an array.
        is_sparse: Whether it was given as a sparse matrix.
    """

    source, is_sparse = "`rows`", False

    def __init__(self, table: Any) -> None:
        self.names: list[Any] | None = list(table.columns) if hasattr(table, "columns") else None
        self.is_sparse = hasattr(table, "toarray")
        if self.is_sparse and math.prod(table.shape) > MOST_CELLS:
            raise InputError(
                f"`rows` has shape {table.shape}, and the limit is {MOST_CELLS:,} cells."
            )
        if self.names is None:
            table = table.toarray() if self.is_sparse else table
            table = table if isinstance(table, np.ndarray) else np.array(table, dtype=object)
        if len(table.shape) != 2 or not table.shape[0]:
            raise InputError(f"`rows` has shape {table.shape}. Give (rows, features).")
        self._table, self.width = table, table.shape[1]

    def _column(self, at: int) -> Any:
        return np.asarray(self._table)[:, at] if self.names is None else self._table[self.names[at]]

    def dtype(self, at: int) -> str:
        """The name of a column's type, in lower case."""
        return str(self._column(at).dtype).lower()

    def labels(self, at: int) -> list[Any]:
        """A column's values as they are."""
        column = self._column(at)
        return column.tolist() if self.names is None else column.to_list()

    def labels_as_written(self, at: int) -> list[Any]:
        """The same, with any spaces that `labels` drops from a file's cells."""
        return self.labels(at)

    def numbers(self, at: int) -> Array:
        """A column that holds numbers, with NaN for what is missing."""
        values = np.asarray(self._column(at))
        try:
            if values.dtype.kind in "biuf":
                return values.astype(np.float64)
            labels = self.labels(at)
            return np.array([np.nan if is_blank(label) else label for label in labels], np.float64)
        except (TypeError, ValueError) as error:
            name = at if self.names is None else self.names[at]
            raise InputError(
                f"The model takes numbers in column {name!r} of `rows`: {first_line(error)}"
            ) from error

    def places(self, names: Sequence[str]) -> list[int]:
        """Where each of the model's columns is."""
        if self.names is not None:
            found = {column_name(str(name)): at for at, name in enumerate(self.names)}
            found |= {name: at for at, name in enumerate(self.names)}
            places = [found.get(name, found.get(column_name(name), -1)) for name in names]
            if -1 not in places:
                return places
            if are_real_names(names):
                raise InputError(
                    f"{self.source} has no column {names[places.index(-1)]!r}, which the model "
                    "needs. Add or rename it."
                )
        if self.width != len(names):
            raise InputError(
                f"{self.source} has {self.width} columns, and the model {len(names)}. Give "
                f"(rows, {len(names)}), in the model's order."
            )
        return list(range(self.width))

    def given_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """The model's names as these rows spell them. LightGBM replaces spaces, for one."""
        if self.names is None or not are_real_names(names):
            return tuple(names)
        return tuple(str(self.names[at]) for at in self.places(names))

    def new_labels(self, column: Column, at: int) -> list[Any]:
        """The labels in a column that the model does not know, each once."""
        known = _levels_by_label(column)
        labels = dict.fromkeys(self._comparable(column, at))
        return [label for label in labels if label not in known and not is_blank(label)]

    def has_text(self, at: int) -> bool:
        """Whether a column holds anything but numbers."""
        try:
            self.numbers(at)
        except InputError:
            return True
        return False

    def _comparable(self, column: Column, at: int) -> list[Any]:
        are_numbers = column.labels and not column.has_text_labels
        return self.numbers(at).tolist() if are_numbers else self.labels(at)

    def levels(self, column: Column, at: int) -> Array:
        """The numbers that stand for a column's categories. An unknown one is NaN."""
        if self.names is None and self._table.dtype.kind in "biuf":
            return self.numbers(at)  # The libraries read an array as codes.
        known, labels = _levels_by_label(column), self._comparable(column, at)
        if unknown := [
            label
            for label in labels
            if label not in known and label is not None and not is_blank(label)
        ]:
            logger.warning(
                "%d rows have a %s that the model does not know, such as %r. It counts as missing.",
                *(len(unknown), column.name, unknown[0]),
            )
        return np.array([known.get(label, np.nan) for label in labels])

    def categorical(self, forest: Forest) -> list[int]:
        """The columns to which a forest's `frame_labels` belong, or none if that is not clear."""
        places = self.places([column.name for column in forest.columns])
        for is_categorical in (lambda at: self.dtype(at) == "category", self.has_text):
            found = [index for index, at in enumerate(places) if is_categorical(at)]
            if len(found) == len(forest.frame_labels):
                return found
        return []

    def matrix(self, forest: Forest, places: Sequence[int] | None = None) -> Array:
        """The rows as numbers, in the model's order of columns."""
        places = places or self.places([column.name for column in forest.columns])
        values = []
        for column, at in zip(forest.columns, places, strict=True):
            if column.labels:
                values.append(self.levels(column, at))
            elif column.levels and forest.library == "LightGBM":
                values.append(np.where((codes := self.numbers(at)) < 0, np.nan, codes))
            elif column.levels and forest.library == "XGBoost" and self.has_text(at):
                raise InputError(
                    f"{self.source} has texts in {column.name!r}, but the model knows those "
                    "categories by code alone, as XGBoost does not store labels beyond ASCII "
                    "whole, or any before 3.1. Give the codes of training: `.cat.codes` in pandas."
                )
            else:
                values.append(self.numbers(at))
        return np.column_stack(values).clip(-LARGEST, LARGEST)


def as_rows(rows: Any) -> Rows | None:
    """What the user gave as `rows`."""
    return rows if isinstance(rows, Rows | None) else Rows(rows)


def are_real_names(names: Sequence[str]) -> bool:
    """Whether a model with these features was fitted with names for its columns."""
    return any(name not in (f"f{at}", f"Column_{at}", str(at)) for at, name in enumerate(names))


def is_blank(label: Any) -> bool:
    """Whether a label stands for a missing value."""
    return str(label) in _MISSING_LABELS


def _levels_by_label(column: Column) -> dict[Any, float]:
    known = dict(zip(column.labels or (), column.levels or (), strict=False))
    return {str(label): level for label, level in known.items() if label is not None} | known
