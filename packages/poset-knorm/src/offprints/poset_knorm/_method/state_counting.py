"""Exact draws from a narrow poset, by counting the ways to finish each state of insertion.

All that matters of a half-built list is which elements still to come may not go before each of its
entries. Lists that agree in that are one shape, and a state is the shapes of A and B.
"""

import math
from random import Random

from .._math.order import Order, Simplex, members_of

_Shape = tuple[int, ...]
# By the number of a shape: its next number if the element goes to the other list, and if it takes
# each open slot, counted from the end.
_Moves = list[tuple[int, list[int]]]
_BITS_PER_STEP = 2000  # Adding and keeping this many bits costs about as much as one move.


class TooManyStates(Exception):
    """Counting would take more steps than it was given."""


class StateCounts:
    """Counts and draws the simplices of a part of a poset, by dynamic programming.

    Args:
        order: The poset.
        group: The set of those elements.
        by_size: Whether to count, and draw, for each |A| apart.
        budget: The most steps to take. A time limit would make the sampler depend on the machine.
    """

    def __init__(self, order: Order, group: int, *, by_size: bool, budget: int) -> None:
        below = {v: (order.below[v] & group).bit_count() for v in members_of(group)}
        above = {v: (order.above[v] & group).bit_count() for v in below}
        self._sequence = sorted(below, key=lambda v: below[v] - above[v])
        # The counts for all |A| are the digits of one integer, so adding to A is a shift.
        most = math.prod(done + 2 - below[v] for done, v in enumerate(self._sequence))
        self._digit = most.bit_length() if by_size else 0
        self._moves: list[_Moves] = []
        self._ways = self._count_back(self._explore(order, group, budget))

    @property
    def counts(self) -> list[int]:
        """The number of simplices for each |A|, or without `by_size`, their total alone."""
        sizes = range(len(self._sequence) + 1) if self._digit else [0]
        return [self._ways_with(self._ways[0][0, 0], size) for size in sizes]

    def draw(self, rng: Random, size: int = 0) -> Simplex:
        """A uniform simplex. With `by_size`, it is one with |A| = `size`."""
        simplex: Simplex = ([], [])
        state = (0, 0)
        ticket = rng.randrange(self._ways_with(self._ways[0][state], size))
        for element, moves, ways in zip(self._sequence, self._moves, self._ways[1:], strict=True):
            (first_passed, first_slots), (second_passed, second_slots) = (moves[s] for s in state)
            choices = [(0, back, (shape, second_passed)) for back, shape in enumerate(first_slots)]
            choices += [(1, back, (first_passed, shape)) for back, shape in enumerate(second_slots)]
            for side, back, state in choices:
                share = self._ways_with(ways[state], size - len(simplex[0]) - (side == 0))
                if ticket < share:
                    simplex[side].insert(len(simplex[side]) - back, element)
                    break
                ticket -= share
        return simplex

    def _ways_with(self, ways: int, more_in_first: int) -> int:
        if not self._digit:
            return ways
        if more_in_first < 0:
            return 0
        return ways >> self._digit * more_in_first & (1 << self._digit) - 1

    def _explore(self, order: Order, to_come: int, budget: int) -> list[set[tuple[int, int]]]:
        """Record the moves of each step, and return the states before it."""
        shapes: list[_Shape] = [()]
        layers = [{(0, 0)}]
        for element in self._sequence:
            to_come ^= 1 << element
            moves, shapes = _moves(shapes, element, order.above[element], to_come)
            self._moves.append(moves)
            budget -= sum(map(len, shapes))
            per_state = self._digit * to_come.bit_count() // _BITS_PER_STEP
            states = set()
            for first, second in layers[-1]:
                first_passed, first_slots = moves[first]
                second_passed, second_slots = moves[second]
                states.update([(shape, second_passed) for shape in first_slots])
                states.update([(first_passed, shape) for shape in second_slots])
                budget -= (len(first_slots) + len(second_slots)) * (1 + per_state)
                if budget < 0:
                    raise TooManyStates
            layers.append(states)
        return layers[:-1]

    def _count_back(self, layers: list[set[tuple[int, int]]]) -> list[dict[tuple[int, int], int]]:
        ways = [{(0, 0): 1}]
        for states, moves in zip(reversed(layers), reversed(self._moves), strict=True):
            later, now = ways[-1], {}
            for first, second in states:
                first_passed, first_slots = moves[first]
                second_passed, second_slots = moves[second]
                into_first = sum([later[shape, second_passed] for shape in first_slots])
                into_second = sum([later[first_passed, shape] for shape in second_slots])
                now[first, second] = (into_first << self._digit) + into_second
            ways.append(now)
        return ways[::-1]


def _moves(
    shapes: list[_Shape], element: int, above: int, to_come: int
) -> tuple[_Moves, list[_Shape]]:
    """Where each shape goes with this element, and the shapes that arise."""
    numbers: dict[_Shape, int] = {}

    def number(barred: list[int]) -> int:
        # An entry that nothing may go before any more is forgotten.
        shape = tuple([group & to_come for group in barred if to_come & ~group])
        return numbers.setdefault(shape, len(numbers))

    moves = []
    for shape in shapes:
        barred, slots = [*shape, 0], []
        for slot in reversed(range(len(barred))):
            if barred[slot] >> element & 1:
                break
            slots.append(number([group | above for group in barred[: slot + 1]] + barred[slot:-1]))
        moves.append((number(barred[:-1]), slots))
    return moves, list(numbers)
