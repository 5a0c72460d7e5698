"""The commands' input: scores from a file or a pipe, and prompts."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.records import (
    Record,
    column_name,
    column_numbers,
    iter_records,
    read_column,
    read_records,
)

from .options import ColumnOptions

Scores = list[NDArray]  # Each behaviour's pairs, from 0 to 1, in the shape `(n, 2, dimensions)`.


class ScoreColumns:
    """Reads the columns that the flags name, and pairs them up.

    Attributes:
        behaviours: A name for each pair of columns, or with --joint, one for all.
    """

    def __init__(self, columns: ColumnOptions) -> None:
        sides = [
            [column_name(name) for name in side] for side in (columns.baseline, columns.audited)
        ]
        if len(sides[0]) != len(sides[1]):
            raise InputError("Give --baseline and --audited equally often.")
        self._pairs = list(zip(*sides, strict=True))
        if len(set(self._pairs)) < len(self._pairs) or any(x == y for x, y in self._pairs):
            raise InputError(
                "A column is compared with itself, or a pair twice. Correct the flags."
            )
        self._low, self._high = columns.range
        if not -math.inf < self._low < self._high < math.inf:
            raise InputError(f"--range is {self._low:g} {self._high:g}. Give the lower end first.")
        self._joint = columns.joint
        self._names = list(dict.fromkeys(chain(*self._pairs)))
        names = [f"{audited} against {baseline}" for baseline, audited in self._pairs]
        self.behaviours = [", ".join(names)] if columns.joint else names

    def read_all(self, path: Path) -> tuple[Scores, Callable[[int], str]]:
        """A whole file's scores, and a function that gives a row's place in the file."""
        from offprints.shared.io.records.columns import read_columns  # PyArrow is slow to import.

        columns = read_columns(path, required=self._names, keep=self._names)
        table = np.column_stack([columns.numbers(name) for name in self._names])
        if bad := self._first_out_of_range(table):
            row, name, score = bad
            raise self._refusal(columns.where(row), name, score, columns.value(name, row))
        return self._paired(table), columns.where

    def read_rows(self, path: Path) -> Iterator[tuple[Scores, str]]:
        """The scores and the place of each row of a pipe, as soon as it arrives."""
        for record in iter_records(path, required=self._names):
            table = np.array([column_numbers([record], name) for name in self._names]).T
            if bad := self._first_out_of_range(table):
                _, name, score = bad
                raise self._refusal(record.where, name, score, record.fields[name])
            yield self._paired(table), record.where

    def _first_out_of_range(self, table: NDArray) -> tuple[int, str, float] | None:
        """The row, column and value of the first score that is NaN or outside --range."""
        is_valid = (table >= self._low) & (table <= self._high)
        if is_valid.all():
            return None
        row, column = np.argwhere(~is_valid)[0]
        return row, self._names[column], table[row, column]

    def _refusal(self, where: str, name: str, score: float, cell: object) -> InputError:
        if math.isnan(score):
            return InputError(
                f"{where}: {name} has no score. Score that answer: dropping pairs afterwards can "
                "hide a shift or make one."
            )
        return InputError(
            f"{where}: {name} is {cell}, outside {self._low:g} to {self._high:g}. Give the "
            "scorer's own ends as --range."
        )

    def _paired(self, table: NDArray) -> Scores:
        table = (table - self._low) / (self._high - self._low)
        pairs = [table[:, [self._names.index(name) for name in pair], None] for pair in self._pairs]
        return [np.concatenate(pairs, axis=2)] if self._joint else pairs


def read_prompts(path: Path, required: list[str]) -> list[Record]:
    """The rows of a file of prompts, with a text in each of the `required` columns."""
    only_prompts = len(required) == 1
    records = read_column(path, "prompt") if only_prompts else read_records(path, required=required)
    for record in records:
        if isinstance(prompt := record.fields["prompt"], dict):  # As in RealToxicityPrompts.
            record.fields["prompt"] = prompt.get("text")
        for name in required:
            if not isinstance(text := record.fields[name], str) or not text.strip():
                raise InputError(f"{record.where}: {name} is {text!r:.40}. Give a text.")
    return records
