"""How an element's yes or no is read from a column."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cells import as_labels, as_number, is_missing


@dataclass(frozen=True)
class Question:
    """A column of yes and no, unless a threshold or labels are given.

    Attributes:
        column: Its name.
        at_least: Yes is a number from this one up.
        labels: Yes is a cell with one of these.
    """

    column: Hashable
    at_least: float | None = None
    labels: frozenset[str] | None = None


def answer(
    questions: Sequence[Question], cells: Any, *, decimals: str
) -> tuple[list[NDArray], NDArray]:
    """Each question's answers from their one column, and which of its cells cannot be read."""
    answers, unreadable = [], np.zeros(len(cells), dtype=bool)
    if any(question.labels is None for question in questions):
        numbers, unreadable = _numbers(cells, decimals)
    if known := frozenset().union(*(question.labels or () for question in questions)):
        labels = _map_cells(as_labels, cells)
        for row, cell_labels in enumerate(labels):
            if not cell_labels <= known and not is_missing(cells[row]):
                unreadable[row] = True
    for question in questions:
        if question.labels is not None:
            answers.append(~np.fromiter(map(question.labels.isdisjoint, labels), dtype=bool))
        elif question.at_least is not None:
            answers.append(numbers >= question.at_least)
        else:
            answers.append(numbers == 1)
            unreadable |= ~(answers[-1] | (numbers == 0) | np.isnan(numbers))
    return answers, unreadable


def _numbers(cells: Any, decimals: str) -> tuple[NDArray, NDArray]:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        with np.errstate(all="ignore"):  # Narrow floats go by their digits, as in `as_number`.
            is_narrow = cells.dtype.kind == "f" and cells.itemsize < 8
            return (cells.astype(str) if is_narrow else cells).astype(float), np.zeros(
                len(cells), dtype=bool
            )
    found = _map_cells(partial(as_number, decimals=decimals), cells)
    unreadable = [number is None for number in found] if None in found else np.zeros(len(found))
    return np.array(found, dtype=float), np.array(unreadable, dtype=bool)


def _map_cells(read: Callable[[Any], Any], cells: Any) -> list[Any]:
    """Read every cell, but each text only once."""
    if set(map(type, cells)) != {str}:
        return list(map(read, cells))
    return list(map({text: read(text) for text in set(cells)}.__getitem__, cells))
