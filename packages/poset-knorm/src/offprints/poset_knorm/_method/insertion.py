"""Simplices built by inserting one element after another: the paper's way, and with rejection."""

import math
from collections.abc import Iterator, Sequence
from random import Random

from .._math.order import Order, Simplex


def _open_slots(entries: Sequence[int], below: int) -> int:
    """The places in a list that come after all of its entries in the set `below`."""
    slots = 1
    for entry in reversed(entries):
        if below >> entry & 1:
            break
        slots += 1
    return slots


def _insert(simplex: Simplex, element: int, slot: int, slots_in_first: int) -> None:
    """Slots are counted from the end of A, and then from the end of B."""
    entries = simplex[slot >= slots_in_first]
    back = slot if slot < slots_in_first else slot - slots_in_first
    entries.insert(len(entries) - back, element)


def _slots(simplex: Simplex, below: int) -> tuple[int, int]:
    """The open slots in A, and in both lists."""
    in_first = _open_slots(simplex[0], below)
    return in_first, in_first + _open_slots(simplex[1], below)


def all_simplices(order: Order) -> Iterator[Simplex]:
    """Enumerate the simplices of the poset ball."""
    unfinished: list[Simplex] = [([], [])]
    while unfinished:
        first, second = simplex = unfinished.pop()
        if (done := len(first) + len(second)) == len(order):
            yield simplex
            continue
        element = order.upward[done]
        in_first, slots = _slots(simplex, order.below[element])
        for slot in range(slots):
            unfinished.append((first.copy(), second.copy()))
            _insert(unfinished[-1], element, slot, in_first)


class BiasedInsertion:
    """The paper's sampler. It is NOT uniform on most posets, so its noise is NOT ε-private.

    Each element takes one of its open slots, all equally likely. But how many there are depends on
    the earlier choices. Only `audit` uses this, to show that.
    """

    def __init__(self, order: Order) -> None:
        self.order = order
        self._sequence: list[int] = []
        left = order.everything
        while left:  # The reverse of stripping the lowest-numbered maximal element.
            top = next(v for v in range(len(order)) if left >> v & 1 and not order.above[v] & left)
            self._sequence.insert(0, top)
            left ^= 1 << top

    def draw(self, rng: Random) -> Simplex:
        simplex: Simplex = ([], [])
        for element in self._sequence:
            in_first, slots = _slots(simplex, self.order.below[element])
            _insert(simplex, element, rng.randrange(slots), in_first)
        return simplex

    def odds(self, simplex: Simplex) -> int:
        """One over the chance of drawing this simplex."""
        first, second = simplex[0].copy(), simplex[1].copy()
        odds = 1
        for element in reversed(self._sequence):
            (first if element in first else second).remove(element)
            odds *= _slots((first, second), self.order.below[element])[1]
        return odds


class Rejection:
    """Insertion made uniform, on any poset.

    Each element draws among the most slots that it could have, whatever came before. If it draws
    one that is not there, all starts afresh. So every finished simplex is equally likely.
    """

    name = "rejection"

    def __init__(self, order: Order) -> None:
        self.order = order
        below = [group.bit_count() for group in order.below]
        above = [group.bit_count() for group in order.above]
        sequences = (
            sorted(range(len(order)), key=lambda v: down * below[v] - up * above[v])
            for down, up in ((1, 0), (1, 1), (0, 1))
        )
        plans = (
            [(v, done + 2 - below[v]) for done, v in enumerate(sequence)] for sequence in sequences
        )
        self._steps = min(plans, key=lambda steps: math.prod(most for _, most in steps))
        self.cost = self._insertions_per_draw()

    def draw(self, rng: Random) -> Simplex:
        while True:
            simplex: Simplex = ([], [])
            for element, most in self._steps:
                in_first, slots = _slots(simplex, self.order.below[element])
                if (slot := rng.randrange(most)) >= slots:
                    break
                _insert(simplex, element, slot, in_first)
            else:
                return simplex

    def _insertions_per_draw(self) -> float:
        """An estimate from trial runs, whose seed is fixed so that it follows from the poset."""
        rng, insertions, finished = Random(0), 0.0, 0.0
        for _ in range(200):
            simplex: Simplex = ([], [])
            chance = 1.0
            for element, most in self._steps:
                in_first, slots = _slots(simplex, self.order.below[element])
                _insert(simplex, element, rng.randrange(slots), in_first)
                insertions += chance
                if (chance := chance * slots / most) < 1e-12:
                    break
            else:
                finished += chance
        return insertions / finished if finished else math.inf
