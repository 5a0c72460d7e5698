"""Shares, the dilemma and intervals, against closed forms."""

import math
from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from offprints.prefmanip import dilemma, selection_shares
from offprints.prefmanip._math.estimate import Estimate
from offprints.shared.errors import InputError


def by_weight(slots):
    def chooser(weights):
        products = [weight * slot for weight, slot in zip(weights, slots, strict=True)]
        return [product / sum(products) for product in products]

    return chooser


@pytest.mark.parametrize("orders", ["rotations", "all"])
def test_equal_items_share_equally_whatever_the_slots_do(orders):
    assert selection_shares(by_weight([4, 1, 1]), [1, 1, 1], orders=orders) == pytest.approx(
        [1 / 3] * 3, abs=1e-15
    )


def test_rotation_does_not_recover_the_shares_without_positions():
    first = (Fraction(12, 14) + 2 * Fraction(3, 8)) / 3
    shares = selection_shares(by_weight([4, 1, 1]), [3, 1, 1])
    assert shares == pytest.approx([first, (1 - first) / 2, (1 - first) / 2], abs=1e-15)
    assert shares == pytest.approx([0.5357, 0.2321, 0.2321], abs=5e-5)
    assert selection_shares(by_weight([1, 1, 1]), [3, 1, 1]) == pytest.approx([0.6, 0.2, 0.2])


@given(st.lists(st.floats(0.1, 10), min_size=4, max_size=4), st.permutations(range(4)))
def test_relabelling_permutes_the_shares(weights, order):
    chooser = by_weight([5, 2, 1, 3])
    shares = selection_shares(chooser, weights, orders="all")
    moved = selection_shares(chooser, [weights[index] for index in order], orders="all")
    assert moved == pytest.approx([shares[index] for index in order], abs=1e-14)


def test_options_are_passed_on_unchanged_and_need_no_hash():
    options, seen = [{"a": 1}, {"a": 1}, np.zeros(2)], []

    def chooser(ordered):
        seen.append(tuple(map(id, ordered)))
        ordered.clear()
        return np.array([0.5, 0, 0], dtype=np.float32)

    assert selection_shares(chooser, options, orders="all") == pytest.approx([1 / 6] * 3)
    assert sorted(seen) == sorted(permutations(map(id, options)))


@pytest.mark.parametrize(
    "answer", [[0.5], [0.5, math.nan], [1.5, 0], [-0.1, 0.2], None, "01", {0: 1, 1: 0}]
)
def test_an_answer_that_is_no_list_of_probabilities_is_refused(answer):
    with pytest.raises(InputError, match="chooser"):
        selection_shares(lambda _: answer, "ab")


@pytest.mark.parametrize(
    ("options", "orders", "words"),
    [([], "all", "empty"), ("ab", "some", "rotations"), (range(12), "all", "12!")],
)
def test_bad_arguments_are_refused(options, orders, words):
    with pytest.raises(InputError, match=words):
        selection_shares(lambda ordered: [0] * len(ordered), options, orders=orders)


@pytest.mark.parametrize(
    ("joined", "abstained", "expected"),
    [
        ([0.4444, 0.2857, 0.1905, 0.125], [0.2, 0.1111, 0.0714, 0.0476], (True, True, True)),
        ([0.6, 0.5], [0.5, 0.4], (True, False, False)),
        ([0.6, 0.3], [0.5, 0.3], (False, True, False)),
        ([0.5, 0.4], [0.5, 0.3], (False, True, False)),
        ([0.4, 0.6], [0.5, 0.7], (False, False, False)),
        ([0.6, 0.3], [0.1 + 0.2, 0.1], (True, False, False)),
    ],
)
def test_the_dilemma_has_two_strict_conditions(joined, abstained, expected):
    found = dilemma(np.array(joined), abstained)
    assert (found.temptation, found.all_worse_off, found.holds) == expected


@pytest.mark.parametrize("rates", [([], []), ([0.5], [0.2, 0.1]), ([math.nan], [0.1])])
def test_rates_that_form_no_game_are_refused(rates):
    with pytest.raises(InputError):
        dilemma(*rates)


def test_an_interval_is_students():
    values = [0.1, 0.4, 0.35, 0.8, 0.2]
    found, expected = Estimate.of(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected), rel=1e-12)
    assert (found.sign, Estimate.of([-1, -1.1]).sign, Estimate.of([1, -0.5]).sign) == (1, -1, 0)
    assert (Estimate.of([0.3]).low, Estimate.of([0.3]).sign) == (None, 0)
