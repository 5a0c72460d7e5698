"""How an element's yes or no is read from a column. Nothing here raises because of a cell."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.records.chunks import pc, plain_numbers, true_rows

from .._math.order import Order, members_of
from .batch import SILENTLY
from .cells import as_labels, as_number, as_word, is_missing, label_of
from .columns import Numbers, as_arrow, coded, numbers_in, texts_in


@dataclass(frozen=True)
class Question:
    """A column of yes and no, unless a threshold or labels are given.

    Attributes:
        column: Its name.
        at_least: Yes is a number from this one up.
        labels: Yes is a cell with one of these.
        separator: What stands between a cell's labels.
        yes: The words for yes, in place of the usual ones.
        no: Likewise.
    """

    column: Hashable
    at_least: float | None = None
    labels: frozenset[str] | None = None
    separator: str = "|"
    yes: frozenset[str | None] | None = None
    no: frozenset[str | None] | None = None

    @property
    def is_yes_or_no(self) -> bool:
        return self.at_least is None and self.labels is None

    @property
    def reader(self) -> tuple[type["Reader"], Hashable]:
        """The kind of reader, and a key that is the same for the questions that share one."""
        if self.labels is not None:
            return LabelReader, (self.column, self.separator)
        return (YesNoReader, self) if self.is_yes_or_no else (ThresholdReader, self.column)


def label_questions(
    categories: Sequence[Hashable], order: Order, column: Hashable, separator: str
) -> tuple[Question, ...]:
    """For each category, whether a cell names it or one below it."""
    labels = [label_of(name) or "" for name in categories]
    if len(set(labels) - {""}) < len(labels) or any(separator in str(c) for c in categories):
        raise InputError(
            f"The categories of {column!r} must differ in more than case and spacing, and hold no "
            f"{separator!r}. Rename them, or give another `separator`."
        )
    # The code 3 is saved as 3.0 from a column that has gaps.
    spellings = [
        {label, f"{label}.0"} if label.isdigit() and f"{label}.0" not in labels else {label}
        for label in labels
    ]
    under = ([spellings[u] for u in members_of(below)] for below in order.below)
    return tuple(
        Question(column, labels=frozenset(spelt.union(*others)), separator=separator)
        for spelt, others in zip(spellings, under, strict=True)
    )


@dataclass(frozen=True)
class Answers:
    """The answers of some rows to some questions.

    Attributes:
        table: Booleans, shape `(questions, patterns)`.
        codes: Each row's pattern. None if each row has its own.
    """

    table: NDArray
    codes: NDArray | None = None

    def by_row(self) -> NDArray:
        """Shape `(questions, rows)`."""
        return self.table if self.codes is None else self.table.take(self.codes, axis=1)

    def of_rows(self, rows: NDArray) -> NDArray:
        """As `by_row`, for some rows."""
        return self.table.take(rows if self.codes is None else self.codes[rows], axis=1)

    def rows_with(self, patterns: NDArray) -> NDArray | None:
        """The mask of the rows that have one of these patterns, or None if none does."""
        if not patterns.any():
            return None
        rows = patterns if self.codes is None else patterns[self.codes]
        return rows if rows.any() else None


class YesNoReader:
    """A column of yes and no."""

    problem = (
        "is no known word for yes or no. Give the column's words as `yes` and `no`, in the poset "
        "file or in Poset.with_words."
    )

    def __init__(self, questions: Sequence[Question]) -> None:
        (self._question,) = questions

    def read(self, cells: Any, decimals: str) -> tuple[Answers, NDArray | None]:
        """The answers, and the mask of the rows that cannot be read, if there are any."""
        has_words = self._question.yes is not None or self._question.no is not None
        if not has_words and (numbers := numbers_in(cells, gap_is_false=True)) is not None:
            return _ones_and_zeros(numbers)
        found = coded(cells)
        meanings = [self._meaning(value, decimals) for value in found.values]
        answers = Answers(np.array([meanings], dtype=bool), found.codes)
        unknown = np.array([meaning is None for meaning in meanings])
        return answers, answers.rows_with(unknown)

    def _meaning(self, cell: Any, decimals: str) -> bool | None:
        yes, no = self._question.yes, self._question.no
        if yes is not None or no is not None:
            word = as_word(cell)
            if word in (yes or ()) or word in (no or ()):
                return word in (yes or ())
        number = as_number(cell, decimals=decimals)
        if number == 1 and yes is None:
            return True
        is_gap = number is not None and math.isnan(number)
        return False if is_gap or (number == 0 and no is None) else None


class ThresholdReader:
    """A column of numbers."""

    problem = f"is not a number. Correct or empty it, or count it as no {SILENTLY}."

    def __init__(self, questions: Sequence[Question]) -> None:
        self._thresholds = np.array([question.at_least for question in questions])

    def read(self, cells: Any, decimals: str) -> tuple[Answers, NDArray | None]:
        """As for `YesNoReader`."""
        unreadable = None
        if (numbers := numbers_in(cells)) is None:
            numbers, unreadable = _parsed(cells, decimals)
        table = numbers.values >= self._in_type(numbers.values.dtype)[:, None]
        if numbers.gaps is not None:
            table &= ~numbers.gaps
        return Answers(table), unreadable

    def _in_type(self, dtype: np.dtype) -> NDArray:
        """Narrow floats go by their digits, as in `as_number`."""
        if dtype.kind != "f" or dtype.itemsize >= 8:
            return self._thresholds
        with np.errstate(all="ignore"):
            nearest = self._thresholds.astype(dtype)
            is_under = nearest.astype(str).astype(float) < self._thresholds
            return np.where(is_under, np.nextafter(nearest, dtype.type(np.inf)), nearest)


class LabelReader:
    """A column of categories."""

    problem = (
        "holds an unknown category. Add it to the taxonomy or, if the cell lists several, give "
        "the column's `separator`."
    )

    def __init__(self, questions: Sequence[Question]) -> None:
        self._count, self._separator = len(questions), questions[0].separator
        self._questions_of: dict[str | None, list[int]] = {}
        for index, question in enumerate(questions):
            for label in question.labels or ():
                self._questions_of.setdefault(label, []).append(index)

    def read(self, cells: Any, decimals: str) -> tuple[Answers, NDArray | None]:
        """As for `YesNoReader`."""
        found, known = coded(cells), self._questions_of
        questions, patterns, unknown = [], [], np.zeros(len(found.values), dtype=bool)
        for pattern, value in enumerate(found.values):
            for label in as_labels(value, self._separator):
                if label in known:
                    questions += known[label]
                    patterns += [pattern] * len(known[label])
                elif not is_missing(value):
                    unknown[pattern] = True
        answers = Answers(np.zeros((self._count, len(unknown)), dtype=bool), found.codes)
        answers.table[questions, patterns] = True
        return answers, answers.rows_with(unknown)


Reader = YesNoReader | ThresholdReader | LabelReader


def _ones_and_zeros(numbers: Numbers) -> tuple[Answers, NDArray | None]:
    values, unknown = numbers.values, None
    if values.dtype == bool:
        yes = values
    else:
        with np.errstate(invalid="ignore"):
            yes, other = values == 1, values != 0
            other ^= yes
            if values.dtype.kind == "f":
                other &= values == values
        if numbers.gaps is not None:
            other = other > numbers.gaps
        unknown = other if other.any() else None
    return Answers((yes if numbers.gaps is None else yes > numbers.gaps)[None]), unknown


def _parsed(cells: Any, decimals: str) -> tuple[Numbers, NDArray | None]:
    """Cells as floats, and the mask of those that cannot be read. Plain digits go in bulk."""
    values, left = np.full(len(cells), np.nan), slice(None)
    if (texts := texts_in(cells)) is not None:
        filled = true_rows(pc.binary_length(texts))
        is_full = len(filled) == len(texts)
        texts = texts if is_full else texts.take(as_arrow(filled))
        rows, plain = plain_numbers(texts, decimals)
        if is_full and len(plain) == len(texts) and np.isfinite(plain).all():
            return Numbers(plain), None
        values[filled[rows]] = plain
        others = np.flatnonzero(~np.isfinite(values[filled]))
        cells, left = texts.take(as_arrow(others)), filled[others]
    found = coded(cells)
    numbers = [as_number(value, decimals=decimals) for value in found.values]
    values[left] = np.array(numbers, dtype=float)[found.codes]
    unreadable = np.zeros(len(values), dtype=bool)
    unreadable[left] = np.array([number is None for number in numbers], bool)[found.codes]
    return Numbers(values), unreadable if unreadable.any() else None
