"""The true counts. Whatever a person's rows hold, they add their own valid records or nothing."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

from .._adapters.batch import SILENTLY, Batch, Reading
from .._adapters.columns import as_column
from .._adapters.decimal_marks import DecimalMarks
from .._adapters.questions import Answers, ThresholdReader
from .._adapters.sources import batches
from .._math.domain import SingleLabel
from .._math.order import Repair, repair_records
from .groups import Groups
from .people import People
from .poset import Poset
from .sections import CELLS, Section, batch_rows, small_enough, yeses


class Tally:
    """One pass over the records. With `strict=False`, no error depends on their values.

    Args:
        poset: The elements, and how each is read.
        repair: For a record that breaks an implication.
        max_records: With 1, a person's rows are merged. With more, their first rows are kept.
        groups: Without them, everyone is in one group.
        reading: The user's options.
        person: The column of ids, or the ids themselves, or None.
    """

    def __init__(
        self,
        poset: Poset,
        repair: Repair,
        max_records: int,
        groups: Groups | None,
        reading: Reading,
        person: Any,
    ) -> None:
        self._poset, self._repair, self._max_records = poset, repair, max_records
        self._groups, self._reading = groups, reading
        self._ids = _Ids(person) if _is_listed(person) else None
        self._id_column = None if self._ids else person
        self._merges = person is not None and max_records == 1
        widths = [len(section.elements) for section in poset._sections if self._merges]
        self._people = None if person is None else People(widths)
        self._marks = DecimalMarks() if reading.refuses and not reading.decimal else None
        self._counts = np.zeros((len(groups) if groups else 1, len(poset) + 1), dtype=np.int64)

    def count(self, records: Any) -> NDArray:
        """For each group, the count of each element and then that of the records."""
        questions = self._poset._questions
        names = [question.column for question in questions]
        names += [] if self._id_column is None else [self._id_column]
        names += [self._groups.column] if self._groups else []
        rows = batch_rows(self._poset._sections)
        for batch in batches(records, list(dict.fromkeys(names)), self._reading, rows):
            for part in small_enough(batch, self._poset._sections):
                self._take(part)
        if self._marks:
            self._marks.check()
        if self._ids:
            self._ids.check_used_up()
        if self._people and self._merges:
            for sections, groups in self._people.records(max(CELLS // len(questions), 2**13)):
                kept = np.ones(len(groups), dtype=bool)
                self._add(sections, kept, groups, lambda _: "A person's merged record")
        return self._counts

    def _take(self, batch: Batch) -> None:
        kept = np.ones(len(batch), dtype=bool)
        kept[list(batch.skipped)] = False
        sections, unreadable = self._read(batch)
        kept[self._rows_of_totals(batch, unreadable)] = False
        for problem, rows in unreadable.items():
            kept[[row for row in batch.titles if rows[row]]] = False
            self._refuse(batch.where, rows & kept, problem)
        groups = self._groups_of(batch, kept)
        if self._people:
            people = self._people_of(batch, self._people, kept, groups)
            if self._merges:
                rows = _indices(kept)
                for section, answers in enumerate(sections):
                    self._people.merge(section, people[rows], answers, rows)
                return
        self._add(sections, kept, groups, batch.where)

    def _read(self, batch: Batch) -> tuple[list[Answers], dict[str, NDArray]]:
        """Each section's answers as given, and the rows that have each problem with a cell."""
        sections, unreadable = [], {}
        for section in self._poset._sections:
            parts = []
            for column, reader, _ in section.readers:
                decimals = self._reading.decimal or batch.decimals
                answers, faulty = reader.read(batch.columns[column], decimals)
                parts.append(answers)
                if self._marks and isinstance(reader, ThresholdReader):
                    self._marks.see(column, batch.columns[column], decimals)
                if faulty is not None:
                    unreadable[f"its {column!r} {reader.problem}"] = faulty
            sections.append(section.joined(parts, len(batch)))
        return sections, unreadable

    def _rows_of_totals(self, batch: Batch, unreadable: dict[str, NDArray]) -> list[int]:
        """The rows that are labelled like totals, and that no valid record could be.

        A label alone is not enough, since "average" can be an answer. So it must stand in place of
        a person's id, or a cell must be unreadable, as a sum is in a column of yes and no.
        """
        totals = []
        for row, column in sorted(batch.labelled.items()):
            is_id = column is not None and column == self._id_column
            is_totals = is_id or any(rows[row] for rows in unreadable.values())
            # Where no answer or id is read, the text may be a label.
            if self._reading.refuses and (is_totals or column is None):
                place = "its first column" if column is None else f"its {column!r}"
                raise InputError(
                    f"{batch.where(row)}: it looks like totals, by the label in {place}. Delete "
                    "it or, if it is a record, put another column first."
                )
            totals += [row] if is_totals else []
        return totals

    def _groups_of(self, batch: Batch, kept: NDArray) -> NDArray | None:
        """Each row's group. Rows that have none are no longer `kept`."""
        if not self._groups:
            return None
        groups = self._groups.numbers(batch.columns[self._groups.column])
        problem = (
            f"its {self._groups.column!r} is none of the declared groups. Add it to `groups`, "
            f'where "" stands for gaps, or leave such rows out {SILENTLY}.'
        )
        self._refuse(batch.where, kept & (groups < 0), problem)
        kept &= groups >= 0
        return groups

    def _people_of(
        self, batch: Batch, known: People, kept: NDArray, groups: NDArray | None
    ) -> NDArray:
        """Each row's person. Rows of no one, in a second group or over the bound are not `kept`."""
        ids = self._ids.take(len(batch)) if self._ids else batch.columns[self._id_column]
        people = known.numbers(ids)
        place = "id" if self._ids else repr(self._id_column)
        problem = f"its {place} names no person. Fill that in, or leave it out {SILENTLY}."
        self._refuse(batch.where, kept & (people < 0), problem)
        kept &= people >= 0

        before, rows = kept.copy(), _indices(kept)
        kept[rows] = known.in_own_group(people[rows], None if groups is None else groups[rows])
        if self._groups:
            problem = (
                f"its person has another {self._groups.column!r} in an earlier row. Give each "
                f"person one group, or keep only their first {SILENTLY}."
            )
            self._refuse(batch.where, before & ~kept, problem)
        if not self._merges:
            before, rows = kept.copy(), _indices(kept)
            kept[rows] = known.within_bound(people[rows], self._max_records)
            if self._reading.strict:
                problem = f"its person has over {self._max_records} rows. Raise `max_records`."
                self._refuse(batch.where, before & ~kept, problem)
        return people

    def _add(
        self,
        sections: list[Answers],
        kept: NDArray,
        groups: NDArray | None,
        where: Callable[[int], str],
    ) -> None:
        """Make the kept records valid, and count them. No other way leads to the counts."""
        rows, size = _indices(kept), len(self._counts)
        groups = groups[rows] if self._groups and groups is not None else None
        for section, given in zip(self._poset._sections, sections, strict=True):
            if self._reading.strict:
                self._check_implications(section, given, kept, where)
            table = repair_records(section.domain.order, given.table, self._repair)
            for rule, broken in section.domain.enforce_single_labels(table):
                if (faulty := given.rows_with(broken)) is not None:
                    self._refuse(where, faulty & kept, _single_label_problem(rule))
            counts = yeses(Answers(table, given.codes), rows, groups, size)
            self._counts[:, section.elements] += counts
        total = np.count_nonzero(kept) if groups is None else np.bincount(groups, minlength=size)
        self._counts[:, -1] += total

    def _check_implications(
        self, section: Section, given: Answers, kept: NDArray, where: Callable[[int], str]
    ) -> None:
        for lower, upper in section.domain.order.covers:
            if (faulty := given.rows_with(given.table[lower] & ~given.table[upper])) is not None:
                u, v = (self._poset.elements[section.elements[at]] for at in (lower, upper))
                problem = f"it has {u!r} without {v!r}, which that implies. Correct one of them."
                self._refuse(where, faulty & kept, problem)

    def _refuse(self, where: Callable[[int], str], faulty: NDArray, problem: str) -> None:
        if self._reading.refuses and faulty.any():
            raise InputError(f"{where(int(faulty.argmax()))}: {problem}")


def _single_label_problem(rule: SingleLabel) -> str:
    inner = ", or one that has subcategories" if rule.leaves_only else ""
    return (
        f"it has several categories in {rule.name}{inner}. Change the taxonomy's `per_record`, or "
        f"count it in none of them {SILENTLY}."
    )


def _indices(mask: NDArray) -> NDArray | slice:
    return slice(None) if mask.all() else np.flatnonzero(mask)


def _is_listed(person: Any) -> bool:
    return isinstance(person, Iterable) and not isinstance(person, str)


class _Ids:
    """Ids that are given beside the records, a batch at a time."""

    def __init__(self, ids: Any) -> None:
        self._ids: Any = as_column(ids) if isinstance(ids, Sized) else iter(ids)
        self._used = 0

    def take(self, count: int) -> Any:
        if len(ids := self._next(count)) < count:
            raise InputError("person is shorter than the records. Give one id for each row.")
        return ids

    def check_used_up(self) -> None:
        if len(self._next(1)):
            raise InputError("person is longer than the records. Give one id for each row.")

    def _next(self, count: int) -> Any:
        if isinstance(self._ids, Iterator):
            return list(islice(self._ids, count))
        self._used += count
        return self._ids[self._used - count : self._used]
