"""What is kept about each person between batches. None of it depends on another person's rows."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._adapters.cells import as_person
from .._adapters.columns import coded
from .._adapters.questions import Answers

_BITS = np.arange(8, dtype=np.uint8)[:, None]


class People:
    """Numbers the people, and holds each one's group, number of rows and merged answers.

    Args:
        widths: The number of elements in each section whose answers are merged.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self._number_of: dict[Hashable, int] = {}
        self._has_only_ints = True  # Until another type comes, they stand for their text.
        self._groups = np.zeros(0, np.int32)  # From 1. Zero is for someone with no row so far.
        self._rows = np.zeros(0, np.int32)
        self._merged = [np.zeros((-(-width // 8), 0), np.uint8) for width in widths]

    def numbers(self, ids: Any) -> NDArray:
        """Each row's person, or -1 if it names no one."""
        found = coded(ids)
        values, kinds = found.values, set(map(type, found.values))
        if self._has_only_ints and not kinds <= {int}:
            self._number_of = {as_person(key): at for key, at in self._number_of.items()}
            self._has_only_ints = False
        number_of = self._number_of
        if self._has_only_ints or kinds == {str}:  # A known id needs no reading.
            numbers = np.fromiter(map(number_of.get, values, repeat(-1)), np.intp, len(values))
        else:
            numbers = np.full(len(values), -1)
        new = np.flatnonzero(numbers < 0)
        people = map(values.__getitem__, new.tolist())
        numbers[new] = [
            -1 if person is None else number_of.setdefault(person, len(number_of))
            for person in (people if self._has_only_ints else map(as_person, people))
        ]
        if len(number_of) > len(self._groups):
            self._grow(len(number_of) * 3 // 2)
        return numbers[found.codes]

    def in_own_group(self, people: NDArray, groups: NDArray | None) -> NDArray:
        """The mask of the rows that are in the same group as their person's first row."""
        if groups is None:
            self._groups[people] = 1
            return np.ones(len(people), dtype=bool)
        new = np.flatnonzero(self._groups[people] == 0)
        newcomers, firsts = np.unique(people[new], return_index=True)
        self._groups[newcomers] = groups[new[firsts]] + 1
        return self._groups[people] == groups + 1

    def within_bound(self, people: NDArray, most: int) -> NDArray:
        """The mask of the rows that are among their person's first `most`."""
        order = np.argsort(people, kind="stable")
        ranked = people[order]
        starts = np.flatnonzero(np.diff(ranked, prepend=-1))
        sizes = np.diff(starts, append=len(people))
        earlier = self._rows[ranked[starts]]
        kept = np.empty(len(people), dtype=bool)
        kept[order] = np.arange(len(people)) + np.repeat(earlier - starts, sizes) < most
        self._rows[ranked[starts]] = np.minimum(earlier + sizes, most)
        return kept

    def merge(self, section: int, people: NDArray, answers: Answers, rows: Any) -> None:
        """Say yes for each person wherever one of these rows of theirs does."""
        table = answers.table.view(np.uint8)
        columns = rows if answers.codes is None else answers.codes[rows]
        for start, merged in zip(range(0, len(table), 8), self._merged[section], strict=True):
            eight = table[start : start + 8]
            octets = (eight << _BITS[: len(eight)]).sum(axis=0, dtype=np.uint8)[columns]
            filled = np.flatnonzero(octets)
            np.bitwise_or.at(merged, people[filled], octets[filled])

    def records(self, step: int) -> Iterator[tuple[list[Answers], NDArray]]:
        """Each section's merged answers, and the groups, of `step` people at a time."""
        present = np.flatnonzero(self._groups)
        for start in range(0, len(present), step):
            people, sections = present[start : start + step], []
            for merged, width in zip(self._merged, self._widths, strict=True):
                bits = merged.take(people, axis=1)[:, None] >> _BITS
                bits &= 1
                sections.append(Answers(bits.reshape(-1, len(people))[:width].view(bool)))
            yield sections, self._groups[people] - 1

    def _grow(self, size: int) -> None:
        added = (0, size - len(self._groups))
        self._groups, self._rows = np.pad(self._groups, added), np.pad(self._rows, added)
        self._merged = [np.pad(merged, ((0, 0), added)) for merged in self._merged]
