r"""Exact draws from a poset that is taken apart in series and in parallel.

Let $c[k]$ count a part's simplices with $|A| = k$. In series, the parts' $c$ are convolved. In
parallel, so are their $c[k] / (k! (n - k)!)$, since the lists interleave in every way. A part that
splits neither way is counted by its states.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate, chain, repeat
from random import Random

from .._math.order import Order, Simplex, components, members_of
from .convolution import Convolution
from .state_counting import StateCounts, TooManyStates

BUDGET = 2_000_000  # Steps of state counting for one part: about a second.
_PIECES_PER_BUDGET = 40  # A part that was cut may be cut many times more, so its tries are short.


@dataclass
class _Part:
    """A node of the series-parallel decomposition tree.

    Attributes:
        group: The set of its elements.
        by_size: Whether its |A| is drawn first, as it must be inside a parallel part.
        budget: The most steps of state counting for it.
        children: The indices of its parts.
        parallel: Whether those are in parallel, and not in series.
        states: Its counts by states, if it has several elements and splits neither way.
        counts: The number of its simplices for each |A|.
        shares: Draws how its |A| is divided among the children.
    """

    group: int
    by_size: bool
    budget: int
    children: range = range(0)
    parallel: bool = False
    states: StateCounts | None = None
    counts: list[int] = field(default_factory=lambda: [1, 1])
    shares: Convolution | None = None


class Decomposition:
    """A uniform sampler. Where a part has too many states, it drops relations to cut the part.

    Attributes:
        order: The poset that is sampled. It has fewer relations than the one given, or the same.
    """

    def __init__(self, order: Order, budget: int = BUDGET) -> None:
        self.order, self.cost = order, len(order)
        # Parts come after their parents. There is no recursion, as they can nest n deep.
        self._parts = [_Part(order.everything, False, budget)]
        if cuts := self._take_apart(budget // _PIECES_PER_BUDGET):
            self.order = _without(order, cuts)
        for part in reversed(self._parts):
            self._count(part)
        self._running = {
            index: list(accumulate(part.counts))
            for index, part in enumerate(self._parts)
            if part.parallel and not part.by_size
        }

    @property
    def name(self) -> str:
        return "state counting" if any(part.states for part in self._parts) else "series-parallel"

    @property
    def simplices(self) -> int:
        """The number of simplices of the poset ball."""
        free = [part for part in self._parts if not part.by_size]
        return math.prod(sum(part.counts) for part in free if part.parallel or not part.children)

    def draw(self, rng: Random) -> Simplex:
        sizes = [0] * len(self._parts)
        for index, part in enumerate(self._parts):
            if running := self._running.get(index):
                sizes[index] = bisect_right(running, rng.randrange(running[-1]))
            if part.shares:
                sizes[part.children.start : part.children.stop] = part.shares.draw(
                    sizes[index], rng
                )

        drawn: dict[int, Simplex] = {}
        for index in reversed(range(len(self._parts))):
            part = self._parts[index]
            if part.states:
                drawn[index] = part.states.draw(rng, sizes[index])
            elif not part.children:
                alone = [part.group.bit_length() - 1]
                in_first = sizes[index] if part.by_size else rng.getrandbits(1)
                drawn[index] = (alone, []) if in_first else ([], alone)
            else:
                firsts, seconds = zip(*[drawn.pop(child) for child in part.children], strict=True)
                if part.parallel:
                    drawn[index] = _interleave(firsts, rng), _interleave(seconds, rng)
                else:
                    drawn[index] = list(chain(*firsts)), list(chain(*seconds))
        return drawn[0]

    def _take_apart(self, short_budget: int) -> list[list[int]]:
        """Fill the list of parts, and return the pairs of sets that were cut apart."""
        order, comparable, cuts = self.order, self.order.comparable, []
        incomparable = [~group for group in comparable]
        for part in self._parts:  # It grows on the way.
            if part.group.bit_count() == 1:
                continue
            groups, budget = components(part.group, comparable), part.budget
            part.parallel = len(groups) > 1
            if not part.parallel:
                groups = components(part.group, incomparable)
                groups.sort(key=lambda group: order.below[group.bit_length() - 1].bit_count())
            if len(groups) == 1:
                try:
                    part.states = StateCounts(
                        order, part.group, by_size=part.by_size, budget=budget
                    )
                    continue
                except TooManyStates:
                    groups, budget, part.parallel = _cut(part.group, comparable), short_budget, True
                    cuts.append(groups)
            part.children = range(len(self._parts), len(self._parts) + len(groups))
            self._parts += [_Part(group, part.by_size or part.parallel, budget) for group in groups]
        return cuts

    def _count(self, part: _Part) -> None:
        tables = [self._parts[child].counts for child in part.children]
        if part.states:
            part.counts = part.states.counts
        elif part.parallel:
            part.shares = Convolution([_times_binomials(table) for table in tables])
            size = part.group.bit_count()
            mixes = math.factorial(size) // math.prod(math.factorial(len(t) - 1) for t in tables)
            scale = part.shares.factor * mixes
            part.counts = [
                weight * scale // ways
                for weight, ways in zip(part.shares.weights, _binomials(size), strict=True)
            ]
        elif tables and part.by_size:
            part.shares = Convolution(tables)
            part.counts = [weight * part.shares.factor for weight in part.shares.weights]


def _binomials(size: int) -> list[int]:
    return list(accumulate(range(size), lambda ways, k: ways * (size - k) // (k + 1), initial=1))


def _times_binomials(counts: list[int]) -> list[int]:
    return [count * ways for count, ways in zip(counts, _binomials(len(counts) - 1), strict=True)]


def _interleave(lists: tuple[list[int], ...], rng: Random) -> list[int]:
    """A uniformly random merge that keeps each list's order."""
    turns = []
    for entries in lists:
        turns += repeat(iter(entries), len(entries))
    rng.shuffle(turns)
    return [next(source) for source in turns]


def _cut(group: int, comparable: list[int]) -> list[int]:
    """Cut a set in two: its best-connected element with all comparable to it, and the rest.

    The first of the two then splits in series.
    """
    families = (comparable[element] & group | 1 << element for element in members_of(group))
    family = max(families, key=int.bit_count)
    return [family, group ^ family]


def _without(order: Order, cuts: list[list[int]]) -> Order:
    """The order without the relations between the two sets of each cut."""
    below = list(order.below)
    for one, other in cuts:
        for element in members_of(one | other):
            below[element] &= ~(other if one >> element & 1 else one)
    return Order.of(
        len(order), ((u, v) for v, lowers in enumerate(below) for u in members_of(lowers))
    )
