"""The true counts. Whatever a row holds, it adds one valid record or nothing."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

from .._adapters.batch import Batch
from .._adapters.cells import as_person
from .._adapters.questions import answer
from .._adapters.sources import batches
from .._math.order import Repair, repair_records
from .poset import Poset

_END = object()


@dataclass
class Tally:
    """One pass over the records. Only with `strict` does an error depend on their values."""

    poset: Poset
    repair: Repair
    max_records: int
    decimal: str | None
    strict: bool
    header_line: int
    _rows_of: dict[Hashable, int] = field(default_factory=dict, repr=False)

    def count(self, records: Any, person: Any) -> list[int]:
        """The count of each element, and then that of the records."""
        by_column: dict[Hashable, list[int]] = {}
        for index, question in enumerate(self.poset._questions):
            by_column.setdefault(question.column, []).append(index)
        listed = isinstance(person, Iterable) and not isinstance(person, str)
        people = iter(person) if listed else None
        names = list(dict.fromkeys([*by_column, *([] if listed or person is None else [person])]))

        counts = np.zeros(len(self.poset) + 1, dtype=np.int64)
        unseen = list(by_column) if self.strict else []  # Columns in which no row has a cell.
        for batch in batches(records, names, self.header_line, self.decimal):
            unseen = [name for name in unseen if all(cell is None for cell in batch.columns[name])]
            kept = np.ones(len(batch.numbers), dtype=bool)
            kept[list(batch.broken)] = False
            problem = "its cells do not fit the columns. Check its quotes."
            self._refuse_if_strict(batch, ~kept, problem)
            given, unreadable = self._answers(batch, by_column)
            kept[self._rows_of_totals(batch, unreadable, None if listed else person)] = False
            if self.strict:
                self._check_answers(batch, given, unreadable)
            answers = repair_records(self.poset._order, given, self.repair)
            if person is not None:
                ids = batch.columns[person] if people is None else _take(people, len(kept))
                kept = self._within_bound(batch, ids, kept)
            counts += [*np.count_nonzero(answers & kept, axis=1), np.count_nonzero(kept)]
        if unseen and counts[-1]:
            raise InputError(f"No row has a {unseen[0]!r}. Check the keys' spelling.")
        if people is not None and next(people, _END) is not _END:
            raise InputError("person is longer than the records. Give one id for each row.")
        return counts.tolist()

    def _answers(
        self, batch: Batch, by_column: dict[Hashable, list[int]]
    ) -> tuple[NDArray, dict[Hashable, NDArray]]:
        """The answers as given, shape `(n, rows)`, and each column's mask of unreadable cells."""
        given, unreadable = np.empty((len(self.poset), len(batch.numbers)), dtype=bool), {}
        for column, indices in by_column.items():
            questions = [self.poset._questions[index] for index in indices]
            given[indices], unreadable[column] = answer(
                questions, batch.columns[column], decimals=self.decimal or batch.decimals
            )
        return given, unreadable

    def _rows_of_totals(
        self, batch: Batch, unreadable: dict[Hashable, NDArray], person_column: Hashable
    ) -> NDArray:
        """The mask of the rows that are labelled like totals, and that no valid record could be.

        A label alone is not enough, since "average" can be an answer. So it must stand in place of
        a person's id, or a cell must be unreadable, as a sum is in a column of yes and no. Only the
        row itself decides: comparing it with the sums of the others would leak them.
        """
        totals, doubtful = np.zeros((2, len(batch.numbers)), dtype=bool)
        for row, column in batch.labelled.items():
            is_id = column is not None and column == person_column
            totals[row] = is_id or any(mask[row] for mask in unreadable.values())
            doubtful[row] = column is None  # No answer or id is read there, so it may be a label.
        problem = "it looks like totals. Delete it or, if it is a record, put another column first."
        self._refuse_if_strict(batch, totals | doubtful, problem)
        return totals

    def _check_answers(
        self, batch: Batch, given: NDArray, unreadable: dict[Hashable, NDArray]
    ) -> None:
        """For `strict`: refuse a cell that cannot be read, or a row that needs repair."""
        for column, mask in unreadable.items():
            problem = f"its {column!r} cannot be read. Correct or empty it."
            self._refuse_if_strict(batch, mask, problem)
        for lower, upper in self.poset._order.covers:
            u, v = self.poset.elements[lower], self.poset.elements[upper]
            problem = f"it has {u!r} without {v!r}, which that implies. Correct one of them."
            self._refuse_if_strict(batch, given[lower] & ~given[upper], problem)

    def _within_bound(self, batch: Batch, ids: Iterable[Any], kept: NDArray) -> NDArray:
        """Keep each person's first rows. That never depends on another person's."""
        people = list(map(as_person, ids.tolist() if isinstance(ids, np.ndarray) else ids))
        named = np.array([person is not None for person in people])
        self._refuse_if_strict(batch, ~named, "it names no person. Fill that in.")
        kept, rows_of = kept & named, self._rows_of
        for index in np.flatnonzero(kept).tolist():
            rows_of[people[index]] = rows = rows_of.get(people[index], 0) + 1
            kept[index] = rows <= self.max_records
        problem = f"its person has over {self.max_records} rows. Raise the bound."
        self._refuse_if_strict(batch, ~kept, problem)
        return kept

    def _refuse_if_strict(self, batch: Batch, faulty: NDArray, problem: str) -> None:
        if self.strict and faulty.any():
            raise InputError(f"{batch.counted_as} {batch.numbers[int(faulty.argmax())]}: {problem}")


def _take(people: Iterator[Any], count: int) -> list[Any]:
    if len(ids := list(islice(people, count))) < count:
        raise InputError("person is shorter than the records. Give one id for each row.")
    return ids
