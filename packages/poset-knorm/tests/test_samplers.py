"""The samplers, against enumeration."""

import inspect
import math
import random
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from offprints.poset_knorm import Mechanism, Poset, audit
from offprints.poset_knorm._math.ball import depths, squared_noise
from offprints.poset_knorm._method.decomposition import Decomposition
from offprints.poset_knorm._method.insertion import BiasedInsertion, Rejection, all_simplices
from offprints.poset_knorm._method.state_counting import StateCounts


def states(order, by_size=False):
    return StateCounts(order, order.everything, by_size=by_size, budget=10**6)


def p_value(draw, simplices):
    rng = random.Random(0)
    seen = Counter(tuple(map(tuple, draw(rng))) for _ in range(max(8000, 20 * len(simplices))))
    assert set(seen) <= set(simplices)
    return stats.chisquare([seen[simplex] for simplex in simplices]).pvalue


@pytest.mark.parametrize("sampler", [Decomposition, states, Rejection])
def test_each_exact_sampler_is_uniform(small, sampler, oracle):
    assert p_value(sampler(small._order).draw, oracle.simplices(small)) > 1e-4


def test_insertion_fails_the_same_test(small, oracle):
    assert p_value(BiasedInsertion(small._order).draw, oracle.simplices(small)) < 1e-10


@pytest.mark.parametrize("size", range(6))
def test_state_counting_is_uniform_given_the_length_of_a(size, oracle):
    fence = Poset(range(5), [(0, 1), (2, 1), (2, 3), (4, 3)])
    sampler = states(fence._order, by_size=True)
    simplices = [simplex for simplex in oracle.simplices(fence) if len(simplex[0]) == size]
    assert p_value(lambda rng: sampler.draw(rng, size), simplices) > 1e-4


@pytest.mark.parametrize("seed", range(25))
def test_counts_equal_enumeration(seed, oracle):
    poset = oracle.random_poset(2 + seed % 5, seed)
    simplices = oracle.simplices(poset)
    by_size = Counter(len(first) for first, _ in simplices)
    assert Decomposition(poset._order).simplices == len(simplices)
    assert states(poset._order, True).counts == [by_size[k] for k in range(len(poset) + 1)]
    assert sorted(tuple(map(tuple, simplex)) for simplex in all_simplices(poset._order)) == sorted(
        simplices
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_two_ways_of_counting_agree_on_larger_posets(seed, oracle):
    order = oracle.random_poset(11, seed, density=0.2)._order
    assert [Decomposition(order).simplices] == states(order).counts


def test_counts_beyond_64_bits_are_exact(oracle):
    assert Decomposition(Poset(range(15), oracle.nhis)._order).simplices == 609_887_750_400
    assert Decomposition(Poset(range(30))._order).simplices == math.factorial(31)


@pytest.mark.parametrize(
    ("size", "pairs", "exact", "inserted"),
    [
        (3, [(1, 0)], Fraction(55, 4), 14),
        (4, [(2, 1), (1, 0), (3, 0)], Fraction(91, 4), Fraction(208, 9)),
        (4, [(1, 0), (2, 0), (3, 1), (3, 2)], Fraction(64, 3), Fraction(64, 3)),
        (5, [(0, 1), (1, 2), (2, 3), (3, 4)], 5 * 6, 5 * 6),
        (4, [], 4 * 6 * 7 // 6, 4 * 6 * 7 // 6),
    ],
    ids=["free element", "NHIS 1", "diamond", "chain", "antichain"],
)
def test_squared_errors_in_exact_fractions(size, pairs, exact, inserted):
    order = Poset(range(size), pairs)._order
    simplices, insertion = list(all_simplices(order)), BiasedInsertion(order)
    errors = squared_noise(depths(order, simplices))[:, :-1].sum(axis=1).tolist()
    assert Fraction(sum(errors), len(errors)) == exact
    chances = [Fraction(1, insertion.odds(simplex)) for simplex in simplices]
    assert sum(chances) == 1
    assert sum(chance * error for chance, error in zip(chances, errors, strict=True)) == inserted


def test_insertion_draws_with_the_chances_that_it_states():
    insertion, rng = BiasedInsertion(Poset(range(3), [(1, 0)])._order), random.Random(0)
    seen = Counter(tuple(map(tuple, insertion.draw(rng))) for _ in range(9000))
    odds = [insertion.odds(tuple(map(list, simplex))) for simplex in seen]
    assert set(odds) == {12, 18}
    assert stats.chisquare(list(seen.values()), 9000 / np.array(odds)).pvalue > 1e-4


@pytest.mark.parametrize("epsilon", [0.1, 1.0])
def test_insertion_loses_more_than_epsilon(epsilon, oracle):
    found = audit(Poset(range(4), oracle.nhis[:3]), "insertion", draws=5000, epsilon=epsilon)
    assert (found.biased, found.simplices, found.ratio) == (True, 32, 1.5)
    assert found.total_variation == pytest.approx(1 / 12)
    assert found.privacy_loss == pytest.approx((epsilon + math.log(1.5),) * 2)


def test_insertions_bias_depends_on_the_labels():
    assert audit(Poset(range(3), [(1, 0)]), "insertion", draws=1000).biased
    assert not audit(Poset(range(3), [(2, 1)]), "insertion", draws=1000).biased


def test_the_audit_tells_noise_by_its_directions(small):
    noise = Mechanism(small, epsilon=0.3).simulate_noise(12_000, seed=0)
    assert not audit(small, noise).biased
    assert audit(small, np.random.default_rng(0).laplace(size=noise.shape)).biased


@pytest.mark.parametrize(
    ("size", "sampler", "words"),
    [(40, "auto", "too many"), (2, [[1.0, 2.0]] * 99, "rounded"), (2, [[0.5]] * 99, "shape")],
    ids=["large", "rounded", "narrow"],
)
def test_the_audit_refuses_what_it_cannot_test(size, sampler, words):
    with pytest.raises(ValueError, match=words):
        audit(Poset(range(size)), sampler)


def test_the_poset_alone_chooses_the_sampler(oracle, caplog):
    wide = oracle.random_poset(22, seed=1, density=0.13)
    posets = Poset(range(15), oracle.nhis), oracle.grid(4), wide
    mechanisms = [Mechanism(poset, epsilon=1) for poset in posets]
    assert [mechanism.method for mechanism in mechanisms] == [
        "series-parallel",
        "state counting",
        "rejection",
    ]
    assert not any(mechanism.dropped for mechanism in mechanisms)
    assert not caplog.text


def test_dropped_relations_are_announced_and_only_enlarge_the_ball(oracle, caplog):
    grid = oracle.grid(7)
    mechanism = Mechanism(grid, epsilon=1)
    assert f"ignores {len(mechanism.dropped)} of its" in caplog.text
    used = Poset(range(49), mechanism._candidates.ball.sampler.order.covers)
    assert oracle.closure(used) < oracle.closure(grid)
    assert set(mechanism.dropped) == set(grid.implies) - oracle.closure(used)
    norms = used.norm(mechanism.simulate_noise(400, seed=0))
    assert stats.kstest(norms, stats.gamma(49).cdf).pvalue > 1e-4
    with pytest.raises(ValueError, match="Rejection would take"):
        Mechanism(grid, epsilon=1, sampler="rejection")


def test_counting_can_be_demanded(oracle):
    with pytest.raises(ValueError, match="too many states"):
        Mechanism(oracle.grid(7), epsilon=1, sampler="counting")


def test_a_cut_poset_is_sampled_uniformly(oracle):
    fence = Poset(range(6), [(0, 1), (2, 1), (2, 3), (4, 3), (1, 5), (3, 5)])
    sampler = Decomposition(fence._order, budget=0)
    used = Poset(range(6), sampler.order.covers)
    assert oracle.closure(used) < oracle.closure(fence)
    assert p_value(sampler.draw, oracle.simplices(used)) > 1e-4


def test_a_chain_of_2000_has_laplace_steps():
    chain = Poset(range(2000), [(u, u + 1) for u in range(1999)])
    mechanism = Mechanism(chain, epsilon=2, mechanism="poset")
    steps = np.diff(mechanism.simulate_noise(10, seed=0), axis=1).ravel()
    assert stats.kstest(steps, stats.laplace(scale=0.5).cdf).pvalue > 1e-4
    assert len(mechanism.release([{0}]).consistent()) == 2000


def test_deep_nesting_needs_no_recursion():
    nested = Poset(range(200), [(u, (u - 1) // 2 * 2) for u in range(1, 200)])
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack()) + 60)
    try:
        first, second = Decomposition(nested._order).draw(random.Random(0))
    finally:
        sys.setrecursionlimit(limit)
    assert sorted(first + second) == list(range(200))
