"""A partial order on 0, ..., n - 1. A set of elements is an integer, with one bit for each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Literal

from numpy.typing import NDArray

# The paper's extended bipartition (A, B): two lists that share out the elements, each list in an
# order that never puts an element before one below it. It names one simplex of the poset ball.
Simplex = tuple[list[int], list[int]]
Repair = Literal["close", "clear"]


def members_of(group: int) -> Iterator[int]:
    """The elements of a set, in rising number."""
    while group:
        lowest = group & -group
        yield lowest.bit_length() - 1
        group ^= lowest


def set_of(elements: Iterable[int]) -> int:
    """The set of some distinct elements."""
    return sum(1 << element for element in elements)


def components(group: int, links: Sequence[int]) -> list[int]:
    """The connected parts of a set, where `links[v]` is the set of v's neighbours."""
    parts = []
    while group:
        part = frontier = group & -group
        while frontier and part != group:
            element = frontier.bit_length() - 1
            reached = links[element] & group & ~part
            part |= reached
            frontier ^= reached | 1 << element
        parts.append(part)
        group ^= part
    return parts


@dataclass(frozen=True)
class Order:
    """The order, in the forms that the algorithms read.

    Attributes:
        upward: The elements in topological order, each after all that lie below it.
        below: For each element, the set of those strictly below it.
        above: For each element, the set of those strictly above it.
        covered: For each element, those directly below it in the Hasse diagram.
    """

    upward: tuple[int, ...]
    below: tuple[int, ...]
    above: tuple[int, ...]
    covered: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, size: int, pairs: Iterable[tuple[int, int]]) -> "Order":
        """The transitive closure of pairs (lower, upper). A cycle raises graphlib's error."""
        lowers: dict[int, set[int]] = {element: set() for element in range(size)}
        for lower, upper in pairs:
            lowers[upper].add(lower)
        upward = tuple(TopologicalSorter(lowers).static_order())

        below, above = [0] * size, [0] * size
        covered: list[tuple[int, ...]] = [()] * size
        for upper in upward:
            for lower in lowers[upper]:
                below[upper] |= below[lower]
            covered[upper] = tuple(sorted(u for u in lowers[upper] if not below[upper] >> u & 1))
            below[upper] |= sum(1 << lower for lower in covered[upper])
        for upper in reversed(upward):
            for lower in covered[upper]:
                above[lower] |= above[upper] | 1 << upper
        return cls(upward, tuple(below), tuple(above), tuple(covered))

    def __len__(self) -> int:
        return len(self.upward)

    @property
    def everything(self) -> int:
        """The set of all elements."""
        return (1 << len(self)) - 1

    @property
    def comparable(self) -> list[int]:
        """For each element, the set of those above or below it."""
        return [below | above for below, above in zip(self.below, self.above, strict=True)]

    @cached_property
    def covers(self) -> list[tuple[int, int]]:
        """The edges (lower, upper) of the Hasse diagram, each after all edges below it."""
        return [(lower, upper) for upper in self.upward for lower in self.covered[upper]]

    def restricted(self, group: int) -> "Order":
        """The order on some elements, numbered afresh."""
        number = {element: index for index, element in enumerate(members_of(group))}
        pairs = []
        for upper in number:
            lowers = self.covered[upper]
            if any(lower not in number for lower in lowers):  # A relation may lead through those.
                lowers = members_of(self.below[upper] & group)
            pairs += [(number[lower], number[upper]) for lower in lowers]
        return Order.of(len(number), pairs)


def repair_records(order: Order, answers: NDArray, repair: Repair) -> NDArray:
    """Make each record respect the order, by its own answers alone.

    Args:
        order: The poset.
        answers: Booleans, shape `(n, rows)`.
        repair: For a yes to u without the v that it implies: "close" says yes to v, and "clear"
            says no to u.
    """
    answers = answers.copy()
    if repair == "close":
        for lower, upper in order.covers:
            answers[upper] |= answers[lower]
    else:
        for lower, upper in reversed(order.covers):
            answers[lower] &= answers[upper]
    return answers
