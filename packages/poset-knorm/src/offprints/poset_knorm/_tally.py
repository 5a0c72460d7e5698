"""The true counts. Whatever a row holds, it adds one valid record or nothing."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

from ._batch import Batch
from ._cells import as_person
from ._order import Order
from ._poset import Poset
from ._questions import answer
from ._sources import batches

Repair = Literal["close", "clear"]
_END = object()


def repaired(order: Order, answers: NDArray, repair: Repair) -> NDArray:
    """Make each record a filter, by its own answers alone. `answers` has the shape `(n, rows)`."""
    answers = answers.copy()
    if repair == "close":
        for lower, upper in order.covers:
            answers[upper] |= answers[lower]
    else:
        for lower, upper in reversed(order.covers):
            answers[lower] &= answers[upper]
    return answers


@dataclass
class Tally:
    """One pass over the records. Only with `strict` does an error depend on them."""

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
        unseen = dict.fromkeys(by_column if self.strict else ())
        for batch in batches(records, names, self.header_line, self.decimal):
            unseen = {x: None for x in unseen if all(own is None for own in batch.columns[x])}
            kept = np.ones(len(batch.numbers), dtype=bool)
            kept[list(batch.broken)] = False
            self._object(batch, ~kept, "its cells do not fit the columns. Check its quotes.")
            answers = self._answers(batch, by_column)
            if person is not None:
                ids = batch.columns[person] if people is None else _take(people, len(kept))
                kept = self._within_bound(batch, ids, kept)
            counts += [*np.count_nonzero(answers & kept, axis=1), np.count_nonzero(kept)]
        if unseen and counts[-1]:
            raise InputError(f"No row has a {next(iter(unseen))!r}. Check the keys' spelling.")
        if people is not None and next(people, _END) is not _END:
            raise InputError("person is longer than the records. Give one id for each row.")
        return counts.tolist()

    def _answers(self, batch: Batch, by_column: dict[Hashable, list[int]]) -> NDArray:
        given = np.empty((len(self.poset), len(batch.numbers)), dtype=bool)
        for column, indices in by_column.items():
            questions = [self.poset._questions[index] for index in indices]
            given[indices], unreadable = answer(
                questions, batch.columns[column], decimals=self.decimal or batch.decimals
            )
            self._object(batch, unreadable, f"its {column!r} cannot be read. Correct or empty it.")
        if self.strict:
            for lower, upper in self.poset._order.covers:
                u, v = self.poset.elements[lower], self.poset.elements[upper]
                problem = f"it has {u!r} without {v!r}, which that implies. Correct one of them."
                self._object(batch, given[lower] & ~given[upper], problem)
        return repaired(self.poset._order, given, self.repair)

    def _within_bound(self, batch: Batch, ids: Iterable[Any], kept: NDArray) -> NDArray:
        """Keep each person's first rows. That never depends on another person's."""
        people = list(map(as_person, ids.tolist() if isinstance(ids, np.ndarray) else ids))
        named = np.array([own is not None for own in people])
        self._object(batch, ~named, "it names no person. Fill that in.")
        kept, rows_of = kept & named, self._rows_of
        for index in np.flatnonzero(kept).tolist():
            rows_of[people[index]] = rows = rows_of.get(people[index], 0) + 1
            kept[index] = rows <= self.max_records
        self._object(batch, ~kept, f"its person has over {self.max_records} rows. Raise the bound.")
        return kept

    def _object(self, batch: Batch, faulty: NDArray, problem: str) -> None:
        if self.strict and faulty.any():
            raise InputError(f"{batch.counted_as} {batch.numbers[int(faulty.argmax())]}: {problem}")


def _take(people: Iterator[Any], count: int) -> list[Any]:
    if len(ids := list(islice(people, count))) < count:
        raise InputError("person is shorter than the records. Give one id for each row.")
    return ids
