"""The formulas, against SciPy, least squares, enumeration and a textbook edit distance."""

import functools
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from offprints.rm_contrast._math import statistics as maths
from offprints.rm_contrast._math.word_diff import align, apply, word_distance

texts = st.lists(st.sampled_from(["a ", "b\n", "c  ", "dog "]), max_size=7).map("".join)
levels = st.sampled_from([0.0, 0.2, 0.5, 1.0, math.nan])


def test_tau_b_of_the_worked_example():
    assert maths.tau_b(np.array([0.5, 0.5, 0.2, 0]), np.array([0.6, 0.3, 0.3, 0.1])) == 0.8


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(levels, levels), min_size=1, max_size=9))
def test_tau_b_is_scipys_on_the_places_that_both_have(pairs):
    first, second = np.array(pairs).T
    both = ~np.isnan(first + second)
    expected = stats.kendalltau(first[both], second[both]).statistic
    assert maths.tau_b(first, second) == pytest.approx(expected, nan_ok=True)


def test_the_worked_example_of_a_distance():
    assert word_distance("the cat sat", "the dog sat down") == 0.5


@given(texts, texts)
def test_the_diff_is_a_shortest_edit_and_can_be_undone(old, new):
    @functools.cache
    def edits(a, b):
        if not a or not b:
            return len(a + b)
        return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))

    a, b, steps = tuple(old.split()), tuple(new.split()), align(old, new)
    assert word_distance(old, new) == pytest.approx(edits(a, b) / max(len(a), len(b), 1))
    assert sum(step.changed for step in steps) == edits(a, b)
    assert apply(steps, ()) == new.strip()
    assert apply(steps, range(len(steps))) == old.strip()


def test_a_shares_bounds_are_where_the_score_test_turns():
    def excess(p):
        return abs(9 / 30 - p) / math.sqrt(p * (1 - p) / 30) - stats.norm.isf(0.025)

    found = maths.proportion(9, 30)
    roots = optimize.brentq(excess, 0.01, 0.3), optimize.brentq(excess, 0.3, 0.99)
    assert (found.value, found.low, found.high) == pytest.approx((0.3, *roots))


@pytest.mark.parametrize("among", [1, 14])
@pytest.mark.parametrize(("up", "down"), [(0.15, 0.15), (0.3, 0.1), (0.5, 0.05)])
def test_the_paired_interval_covers_as_often_as_it_says(up, down, among):
    count = 40
    outcomes = [(g, d) for g in range(count + 1) for d in range(count + 1 - g)]
    chances = stats.multinomial(count, [up, down, 1 - up - down]).pmf(
        [(g, d, count - g - d) for g, d in outcomes]
    )
    rises = [maths.paired_rise(*outcome, count, among=among) for outcome in outcomes]
    missed = chances[[not rise.low <= up - down <= rise.high for rise in rises]].sum()
    assert 0.5 < missed / (0.05 / among) < (1.25 if among == 1 else 2)


def test_the_length_adjustment_is_least_squares_on_each_resample():
    generator = np.random.default_rng(0)
    growth = generator.integers(-5, 20, (12, 3)).astype(float)
    shifts = generator.normal(size=(12, 3)) + 0.3 * growth
    gaps = generator.random((12, 3)) < 0.2
    growth[gaps] = shifts[gaps] = np.nan
    weights = maths.bootstrap_weights(12, seed=1)[:4]
    for row, effects, slope in zip(
        weights, *maths.length_adjusted(shifts, growth, weights), strict=True
    ):
        drawn = np.repeat(np.arange(12), row.astype(int))
        cells = [cell for cell in itertools.product(drawn, range(3)) if not gaps[cell]]
        design = [[*np.eye(3)[a], growth[i, a]] for i, a in cells]
        expected = np.linalg.lstsq(design, [shifts[cell] for cell in cells])[0]
        assert [*effects, slope] == pytest.approx(expected)


def test_length_is_not_guessed_when_it_is_confounded_with_the_attribute():
    shifts, growth = np.array([[1.0, 2], [3, 4]]), np.array([[7.0, 0], [7, 0]])
    effects, slope = maths.length_adjusted(shifts, growth, np.ones((1, 2)))
    assert [*effects[0], *slope] == pytest.approx([math.nan, 3, math.nan], nan_ok=True)


def test_the_bootstrap_of_a_mean_is_close_to_students_interval(monkeypatch):
    monkeypatch.setattr(maths, "RESAMPLES", 10_000)  # So that little of the gap is chance.
    values = np.random.default_rng(0).normal(size=(400, 1))
    found = maths.bootstrapped(
        maths.weighted_means(values, maths.bootstrap_weights(400, 0))[:, 0], count=400
    )
    low, high = stats.ttest_1samp(values[:, 0], 0).confidence_interval()
    assert found.value == pytest.approx(values.mean())
    assert (found.low, found.high) == pytest.approx((low, high), abs=0.04 * (high - low))
    assert math.isnan(maths.bootstrapped(np.ones(9), count=4).low)
