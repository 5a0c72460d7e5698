"""Small posets, and oracles that share no code with the package."""

import itertools
import random

import pytest

from offprints.poset_knorm import Poset

NHIS = [(2, 1), (1, 0), (3, 0), *((u, 4) for u in range(5, 11)), *((u, 11) for u in (12, 13, 14))]
N = [(2, 0), (3, 0), (3, 1)]
SMALL = {
    "one relation and a free element": (3, [(1, 0)]),
    "two chains": (4, [(1, 0), (3, 2)]),
    "N": (4, N),
    "NHIS 1": (4, NHIS[:3]),
    "N beside an element": (5, N),
    "N under a top, beside an element": (6, [*N, (0, 4), (1, 4)]),
    "fence": (5, [(0, 1), (2, 1), (2, 3), (4, 3)]),
}


class Oracle:
    nhis = NHIS

    @staticmethod
    def closure(poset):
        pairs = set(poset.implies)
        for middle in poset.elements:
            pairs |= {(u, w) for u, v in pairs if v == middle for x, w in pairs if x == middle}
        return pairs

    @classmethod
    def simplices(cls, poset):
        """Every way to cut a permutation in two, in which each half ascends."""
        pairs = cls.closure(poset)

        def ascends(entries):
            return not any((b, a) in pairs for a, b in itertools.combinations(entries, 2))

        return [
            (order[:cut], order[cut:])
            for order in itertools.permutations(poset.elements)
            for cut in range(len(order) + 1)
            if ascends(order[:cut]) and ascends(order[cut:])
        ]

    @staticmethod
    def filters(poset):
        records = itertools.product((0, 1), repeat=len(poset))
        return [x for x in records if all(x[u] <= x[v] for u, v in poset.implies)]

    @staticmethod
    def random_poset(size, seed, density=0.4):
        rng = random.Random(seed)
        order = rng.sample(range(size), size)
        pairs = [pair for pair in itertools.combinations(order, 2) if rng.random() < density]
        return Poset(range(size), pairs)

    @staticmethod
    def grid(side):
        steps = [(i, i + 1) for i in range(side**2) if (i + 1) % side]
        return Poset(range(side**2), steps + [(i, i + side) for i in range(side**2 - side)])


@pytest.fixture(scope="session")
def oracle():
    return Oracle


@pytest.fixture(params=SMALL)
def small(request):
    """A poset on which the paper's sampler is biased."""
    size, pairs = SMALL[request.param]
    return Poset(range(size), pairs)


@pytest.fixture
def seeded(monkeypatch):
    """Give every release the same random stream."""
    monkeypatch.setattr("secrets.SystemRandom", lambda: random.Random(0))
