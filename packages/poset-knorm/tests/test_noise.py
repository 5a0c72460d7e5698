"""The ball, the law of the noise, and its exact rounding."""

import itertools
import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from scipy import optimize, spatial, stats

from offprints.poset_knorm import Mechanism, Poset
from offprints.poset_knorm._math import rounding
from offprints.poset_knorm._math.ball import depths, noise_in_simplex, simplices_of
from offprints.poset_knorm._math.isotonic import nearest_consistent
from offprints.poset_knorm._math.rounding import _binary_place, _exponential, rounded_noise
from offprints.poset_knorm._method.insertion import all_simplices


def vertices(poset, oracle):
    rooted = np.array([(1, *record) for record in oracle.filters(poset)], dtype=float)
    return np.vstack([rooted, -rooted])


@pytest.mark.parametrize("seed", range(8))
def test_the_norm_is_that_of_a_linear_programme(seed, oracle):
    poset, rng = oracle.random_poset(6, seed), np.random.default_rng(seed)
    corners, point = vertices(poset, oracle).T, rng.normal(size=7)
    weights = np.ones(corners.shape[1])
    rooted = optimize.linprog(weights, A_eq=corners, b_eq=point).fun
    unrooted = optimize.linprog(weights, A_eq=corners[1:], b_eq=point[1:]).fun
    assert poset.norm(point[1:], total=point[0]) == pytest.approx(rooted, rel=1e-9)
    assert poset.norm(point[1:]) == pytest.approx(unrooted, rel=1e-9)


def test_a_valid_record_has_norm_one_and_an_invalid_one_more(small, oracle):
    assert (small.norm(oracle.filters(small), total=1) == 1).all()
    lower, _ = small.implies[0]
    assert small.norm(np.eye(len(small))[lower], total=1) > 1


def test_the_simplices_fill_the_ball(oracle):
    poset = Poset(range(4), [(2, 0), (3, 0), (3, 1)])
    volume = spatial.ConvexHull(vertices(poset, oracle), qhull_options="QJ").volume
    assert volume == pytest.approx(2 * 44 / math.factorial(5), rel=1e-6)
    assert len(list(all_simplices(poset._order))) == 44


def test_noise_lies_in_its_simplex_with_the_sum_of_its_exponentials_as_norm(small):
    simplices = list(all_simplices(small._order))
    exponentials = np.random.default_rng(0).exponential(size=(len(simplices), len(small) + 2))
    noise = noise_in_simplex(depths(small._order, simplices), exponentials)
    assert simplices_of(small._order, noise[:, :-1]) == simplices
    lengths = np.array([[len(first)] for first, _ in simplices])
    lasts = np.take_along_axis(exponentials, lengths, axis=1)[:, 0], exponentials[:, -1]
    expected = exponentials.sum(axis=1) - 2 * np.minimum(*lasts)  # The root's two ends cancel.
    assert small.norm(noise[:, :-1], total=noise[:, -1]) == pytest.approx(expected)


def test_the_noise_has_the_law_of_rejection_from_a_box(oracle):
    poset, rng = Poset(range(4), oracle.nhis[:3]), np.random.default_rng(0)
    facets = spatial.ConvexHull(vertices(poset, oracle), qhull_options="QJ").equations
    box = rng.uniform(-1, 1, (600_000, 5))
    for facet in facets:
        box = box[box @ facet[:-1] + facet[-1] <= 0]
    expected = box[:, 1:] * rng.gamma(6, 1 / 0.5, (len(box), 1))
    noise = Mechanism(poset, epsilon=0.5).simulate_noise(10_000, seed=0)
    for direction in [*np.eye(4), *rng.normal(size=(4, 4))]:
        assert stats.ks_2samp(noise @ direction, expected @ direction).pvalue > 1e-4


def test_simulated_noise_follows_the_elements_and_the_sensitivity():
    poset = Poset(["top", "low", "middle"], [("low", "middle"), ("middle", "top")])
    noise = Mechanism(poset, epsilon=1, mechanism="poset").simulate_noise(20_000, seed=1)
    assert noise.var(axis=0) == pytest.approx([6, 2, 4], rel=0.06)
    wider = Mechanism(poset, epsilon=0.5, neighbours="replace", max_records=3, mechanism="poset")
    assert wider.simulate_noise(20_000, seed=1) == pytest.approx(12 * noise)
    assert wider.simulate_noise(0, seed=1).shape == (0, 3)


def test_an_exponentials_places_have_their_exact_law():
    rng = random.Random(0)
    seen = np.bincount([min(_exponential(4, rng), 16) for _ in range(20_000)])
    chances = -np.diff([*np.exp(-np.arange(17) / 4), 0])
    assert stats.chisquare(seen, 20_000 * chances).pvalue > 1e-4
    ones = sum(_binary_place(1, rng) for _ in range(20_000))
    assert stats.binomtest(ones, 20_000, 1 / (1 + math.exp(0.5))).pvalue > 1e-4


@pytest.mark.parametrize("places", [0, 2, None])
def test_rounding_has_the_ideal_law_from_any_precision(places):
    """With few places nearly every draw is refined, and drawing afresh would fail this."""
    order, rng = Poset(range(2), [(0, 1)])._order, random.Random(0)
    depth = depths(order, [([0], [1])])  # The noise is E and E - E'.
    draws = np.array([rounded_noise(depth, Fraction(5, 3), rng, places) for _ in range(6000)])
    for column, law in enumerate([stats.expon(scale=5 / 3), stats.laplace(scale=5 / 3)]):
        lowest = -5 * column
        seen = np.bincount(draws[:, column].clip(lowest, 5) - lowest)
        chances = np.diff([0, *law.cdf(np.arange(lowest, 5) + 0.5), 1])
        assert stats.chisquare(seen, 6000 * chances).pvalue > 1e-4


@pytest.mark.parametrize("places", [0, 2])
def test_rounding_is_that_of_the_exponentials_which_it_uncovers(small, places, monkeypatch):
    rng, scale = random.Random(0), Fraction(5, 3)
    for simplex in list(all_simplices(small._order))[:40]:
        hidden = [Fraction(rng.getrandbits(64), 2**62) for _ in range(len(small) + 2)]

        def uncover(steps, turns=itertools.cycle(hidden)):  # noqa: B008
            return math.floor(next(turns) * steps)

        monkeypatch.setattr(rounding, "_exponential", lambda steps, _: uncover(steps))
        monkeypatch.setattr(rounding, "_binary_place", lambda place, _: uncover(2**place) % 2)
        depth = depths(small._order, [simplex])
        ideal = noise_in_simplex(depth, np.array([hidden], dtype=object))[0]
        assert rounded_noise(depth, scale, rng, places) == [round(scale * y) for y in ideal]


def test_rounding_asks_for_no_float():
    class Integers(random.Random):
        def getrandbits(self, k):
            return super().getrandbits(k)

        def random(self):
            raise AssertionError

    poset = Poset(range(7), [(2, 0), (3, 0), (3, 1), (4, 5)])
    for name in ("counting", "rejection"):
        sampler, rng = (
            Mechanism(poset, epsilon=1, sampler=name)._candidates.ball.sampler,
            Integers(0),
        )
        noise = rounded_noise(depths(sampler.order, [sampler.draw(rng)]), Fraction(10**9), rng)
        assert {type(value) for value in noise} == {int}


def test_releases_have_the_planned_error_and_intervals(oracle, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr("secrets.SystemRandom", lambda: rng)
    poset = Poset(range(4), oracle.nhis[:3])
    mechanism = Mechanism(poset, epsilon=0.5, neighbours="replace", mechanism="poset")
    records = mechanism.load(np.ones((1000, 4), dtype=bool))
    releases = [mechanism.release(records) for _ in range(2500)]
    errors = np.array([list(release.counts.values()) for release in releases]) - 1000
    plan = mechanism.plan(0.9)
    assert plan.squared_errors["poset"] == pytest.approx(16 * 91 / 4, rel=0.02)
    assert (errors**2).sum(axis=1).mean() == pytest.approx(16 * 91 / 4, rel=0.08)
    assert np.abs(errors.mean(axis=0)).max() < 1
    held = Counter(
        element
        for release in releases
        for element, (low, high) in release.intervals(0.9).items()
        if low <= 1000 <= high
    )
    held["total"] = sum(abs(release.total - 1000) <= plan.total_margin for release in releases)
    assert np.array(list(held.values())) / 2500 == pytest.approx([0.905] * 5, abs=0.03)


def test_the_plan_gives_the_rivals_known_errors():
    curves = Poset.from_thresholds({name: range(16) for name in "abc"})
    errors = Mechanism(curves, epsilon=1).plan().squared_errors
    assert (errors["linf"], errors["laplace"]) == (39_200, 221_184)
    assert (errors["poset"], errors["split"]) == pytest.approx((3700, 7344), rel=0.04)


def test_replacement_costs_the_ball_but_not_the_cube():
    plain, replaced = (
        Mechanism(Poset(["a", "b"]), epsilon=2, max_records=3, neighbours=name)
        .plan()
        .squared_errors
        for name in ("add_remove", "replace")
    )
    for name, factor in {"poset": 4, "histogram": 4, "laplace": 1}.items():
        assert replaced[name] == pytest.approx(factor * plain[name], rel=0.03)
    # Once the cube can be chosen, it has a third coordinate, for the total.
    assert (plain["linf"], replaced["linf"]) == pytest.approx((8 * 1.5**2, 40 / 3 * 1.5**2))
    assert plain["laplace"] == pytest.approx(2 * 2 * (2 * 3 / 2) ** 2)
    assert plain["split"] == pytest.approx(2 * stats.dlaplace(1 / 3).var())


@pytest.mark.parametrize("seed", range(12))
def test_consistent_counts_are_the_nearest_ones(seed, oracle):
    poset, noisy = oracle.random_poset(5, seed), np.random.default_rng(seed).integers(-2, 7, 5)
    choices = np.array(list(itertools.product(range(7), repeat=5)))
    for lower, upper in poset.implies:
        choices = choices[choices[:, lower] <= choices[:, upper]]
    nearest = nearest_consistent(noisy, list(poset.implies))
    assert (choices == nearest).all(axis=1).any()
    assert ((nearest - noisy) ** 2).sum() == ((choices - noisy) ** 2).sum(axis=1).min()


def test_consistent_counts_on_a_chain_are_scipys():
    noisy = np.random.default_rng(0).normal(np.linspace(0, 1e9, 60), 1e8).astype(int)
    nearest = nearest_consistent(noisy, [(u, u + 1) for u in range(59)])
    assert nearest == pytest.approx(optimize.isotonic_regression(noisy).x.clip(0), abs=0.5)
