"""The posets of the benchmarks, and OpenDP's Laplace mechanism."""

import random

import numpy as np
import opendp.prelude as dp

from offprints.poset_knorm import Poset

dp.enable_features("contrib")


def nhis(sections):
    """The shape of the first sections of the National Health Interview Survey, as in the paper."""
    size = (4, 11, 15)[sections - 1]
    gates = {1: 0, 2: 1, 3: 0} | dict.fromkeys(range(5, 11), 4) | dict.fromkeys((12, 13, 14), 11)
    return Poset(range(size), [pair for pair in gates.items() if pair[0] < size])


def survey(size, seed=0):
    """Five opening questions, and each other one behind a random earlier one."""
    rng = random.Random(seed)
    return Poset(range(size), [(u, rng.randrange(u)) for u in range(5, size)])


def funnel():
    return Poset.from_taxonomy({"visit": {"cart": {"checkout": ["paid"]}}}, column="event")


def taxonomy(per_record):
    """500 categories: 20 of them, with 24 under each."""
    tree = {f"family {i}": [f"kind {i}-{j}" for j in range(24)] for i in range(20)}
    return Poset.from_taxonomy(tree, column="category", per_record=per_record)


def chain(size):
    return Poset(range(size), [(u + 1, u) for u in range(size - 1)])


def grid(side):
    steps = [(u, u + 1) for u in range(side**2) if (u + 1) % side]
    return Poset(range(side**2), steps + [(u, u + side) for u in range(side**2 - side)])


def random_dag(size, seed):
    """The paper's: 10 n² steps, each of which toggles a random edge unless that makes a cycle."""
    rng, children = random.Random(seed), [0] * size
    for _ in range(10 * size**2):
        u, v = rng.randrange(size), rng.randrange(size)
        seen = frontier = 1 << v
        while frontier and not seen >> u & 1:
            node = frontier.bit_length() - 1
            frontier = frontier ^ 1 << node | children[node] & ~seen
            seen |= children[node]
        if not seen >> u & 1:
            children[u] ^= 1 << v
    edges = [(u, v) for u in range(size) for v in range(size) if children[u] >> v & 1]
    return Poset(range(size), edges)


def valid_records(poset, rows, seed=0):
    records = np.random.default_rng(seed).random((rows, len(poset))) < 0.7
    for lower, upper in reversed(poset._order.covers):
        records[:, lower] &= records[:, upper]
    return records


def opendp_laplace(sensitivity, epsilon):
    """A measurement on a list of integers."""
    domain = dp.vector_domain(dp.atom_domain(T="i64"))
    measurement = dp.m.make_laplace(domain, dp.l1_distance(T="i64"), sensitivity / epsilon)
    assert abs(measurement.map(sensitivity) / epsilon - 1) < 1e-9
    return measurement
