"""`compare` on arrays, against closed forms, enumeration and simulation."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from offprints.bsa_audit import Audit, compare, compare_metrics


def flips(fell, rose, same=100):
    kinds = np.repeat([0, 1, 2, 3], [fell, rose, same // 2, same // 2])
    return np.array([[1, 0, 1, 0], [0, 1, 1, 0]])[:, kinds]


def assert_rare(trial, runs=200, alpha=0.2):
    alarms = sum(trial(np.random.default_rng(seed), alpha).rejected for seed in range(runs))
    assert alarms > 0 and stats.binomtest(alarms, runs, alpha, "greater").pvalue > 0.01


def test_two_values_get_mcnemars_exact_test_and_bonett_and_prices_interval():
    at_most_4 = sum(math.comb(18, k) for k in range(5)) / 2**18
    old, new = flips(14, 4)
    result = compare(old, new)
    assert result.p_value == pytest.approx(2 * at_most_4)
    assert compare(old, new, direction="down").p_value == pytest.approx(at_most_4)
    assert compare(3 * old + 2, 3 * new + 2).p_value == result.p_value
    assert not compare(old, new, direction="up").rejected
    assert (result.rejected, result.description, result.test) == (True, "the rate fell", "McNemar")
    assert (result.fell, result.rose) == (tuple(range(14)), (14, 15, 16, 17))
    fell, rose = 15 / 120, 5 / 120
    margin = stats.t.ppf(0.975, 119) * math.sqrt((fell + rose - (fell - rose) ** 2) / 120)
    assert result.interval == pytest.approx((rose - fell - margin, rose - fell + margin))


def test_unpaired_rates_get_fishers_exact_test():
    old, new = np.arange(50) < 40, np.arange(30) < 15
    result = compare(old, new, paired=False, direction="down")
    assert result.p_value == pytest.approx(stats.hypergeom.cdf(15, 80, 55, 30))
    assert (result.cases, result.difference) == ((50, 30), pytest.approx(-0.3))
    assert result.interval[0] < -0.3 < result.interval[1] < 0


@pytest.mark.parametrize("paired", [True, False])
def test_the_means_p_value_is_that_of_enumeration(paired):
    old = np.array([0.3, 0.9, 1.7, 2.2, 3.6, 4.1, 5.3, 6.7]) * (1 if paired else 0.2)
    new = old - [0.9, 0.7, 0.8, -0.1, 1.1, 0.6, -0.2, 0.75]
    if paired:
        sums = np.array(list(itertools.product((-1, 1), repeat=8))) @ (new - old)
        exact = np.mean(sums <= (new - old).sum() + 1e-9)
    else:
        sums = np.array(list(map(sum, itertools.combinations([*old, *new], 8))))
        exact = np.mean(sums <= new.sum() + 1e-9)
    result = compare(old, new, direction="down", paired=paired, alpha=0.1)
    assert result.p_value == pytest.approx(exact / 0.8, abs=4 * math.sqrt(exact / 9999))


def test_large_samples_keep_the_power_of_the_t_test():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=50_000) + rng.normal(size=(2, 50_000))
    new += old.mean() - new.mean() + 0.015
    expected = stats.ttest_rel(new, old).pvalue / 0.8
    assert compare(old, new).p_value == pytest.approx(expected, abs=0.012)


@pytest.mark.parametrize("direction", ["both", "down"])
@pytest.mark.parametrize("paired", [True, False])
def test_false_alarms_stay_under_alpha(direction, paired):
    def trial(rng, alpha):
        old, new = rng.beta(1, 20, 40).round(2), rng.beta(1, 20, 40 if paired else 9).round(2)
        return compare(old, new, direction=direction, paired=paired, alpha=alpha)

    assert_rare(trial, runs=150)


def test_the_order_of_the_pairs_does_not_matter():
    old, new = np.random.default_rng(0).beta(2, 5, (2, 2000)).round(2)
    order = old.argsort()
    assert compare(old[order], new[order]).p_value == compare(old, new).p_value


STORED = {
    "float32": lambda scores: scores.astype("float32"),
    "six decimals": lambda scores: scores.round(6),
    "three decimals": lambda scores: scores.round(3),
    "both": lambda scores: scores.astype("float32").round(6),
}


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("name", STORED)
def test_rounding_is_no_change(name, scale):
    old, new = np.random.default_rng(0).binomial(3, 0.7, (2, 3000)) / 3 * scale
    same = compare(STORED[name](old), old)
    assert (same.p_value, same.difference, same.fell, same.rose) == (1, 0, (), ())
    for paired in (True, False):
        rounded = compare(STORED[name](old), new, paired=paired)
        assert rounded.p_value == pytest.approx(compare(old, new, paired=paired).p_value, abs=0.15)


def test_tiny_scores_are_not_taken_for_rounding():
    old = np.random.default_rng(0).random(100) * 1e-9
    assert compare(old, 2 * old).description == "the mean rose"


@pytest.mark.parametrize("paired", [True, False])
def test_a_tail_is_found_where_the_mean_is_equal(paired):
    old, new = 0.3 + 0.4 * np.random.default_rng(0).beta(5, 5, (2, 1000))
    new[:40] = 0
    new *= old.mean() / new.mean()
    result = compare(old, new, direction="down", paired=paired)
    assert (result.rejected, result.description) == (True, "the lower tail grew")
    assert set(result.fell[:40]) == (set(range(40)) if paired else set())
    mirrored = compare(-old, -new, direction="up", paired=paired)
    assert mirrored.description == "the upper tail grew"


def test_an_improvement_passes_a_gate_for_falls():
    rng = np.random.default_rng(0)
    old, new = rng.beta(2, 5, 500), rng.beta(3, 5, 500)
    outcomes = {way: compare(old, new, direction=way) for way in ("down", "up", "both")}
    assert [result.rejected for result in outcomes.values()] == [False, True, True]
    assert outcomes["down"].undecided is None and "No fall was found" in str(outcomes["down"])


def test_a_better_and_steadier_model_passes_though_it_has_fewer_peaks():
    rng = np.random.default_rng(0)
    old, new = rng.random(2000), rng.uniform(0.7, 0.8, 2000)
    assert not compare(old, new, direction="down").rejected
    assert not compare(-old, -new, direction="up").rejected
    assert not Audit(direction="down").update(old, new).rejected


def test_it_is_undecided_until_the_worst_scores_would_fail():
    for count, is_enough in ((5, False), (6, True)):
        assert compare([1] * count, [0] * count).rejected == is_enough
        varied = np.arange(count) / 7
        assert (compare(varied, varied).undecided is None) == is_enough
    assert "could have failed" in compare(*flips(3, 0, 0), direction="down").undecided
    rarely_right = np.arange(100) < 3
    assert compare(rarely_right, rarely_right, direction="down").undecided
    assert not compare(rarely_right, ~rarely_right, direction="down").undecided
    assert "the same" in compare([0.5] * 100, [0.5] * 100).undecided
    assert compare(np.arange(99), np.arange(99), alpha=1e-9).undecided
    with pytest.raises(TypeError, match="undecided"):
        bool(compare([0, 1], [0, 1]))


def test_metrics_share_alpha_by_holms_method():
    pairs = {"a": flips(14, 4), "b": flips(20, 2), "c": flips(5, 5), "copy of b": flips(20, 2)}
    results = compare_metrics(
        *({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    )
    alone = {name: compare(*pair).p_value for name, pair in pairs.items()}
    expected = [2 * alone["a"], 3 * alone["b"], 1, 3 * alone["b"]]
    assert [result.p_value for result in results.values()] == pytest.approx(expected)
    assert [result.rejected for result in results.values()] == [False, True, False, True]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: compare([0, math.nan], [0, 1]), "row 1: the baseline score is nan"),
        (lambda: compare([0, 1], [0, 1e200]), "row 1: the audited"),
        (lambda: compare([0, 1], [0]), "no partner"),
        (lambda: compare([], []), "shape"),
        (lambda: compare(np.eye(3), np.eye(3)), "Average repeats"),
        (lambda: compare([0], [1], direction="worse"), "down, up, both"),
        (lambda: compare([0], [1], alpha=1), "`alpha` is 1"),
        (lambda: compare_metrics({"a": [0]}, {"b": [0]}), "the same for both"),
        (lambda: compare_metrics({"a": [0]}, {"a": [None]}), "a: row 0"),
        (lambda: compare_metrics([0], [1]), "two mappings"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_each_metric_may_have_its_own_direction():
    old, new = (dict.fromkeys("ab", side) for side in flips(2, 20))
    results = compare_metrics(old, new, direction={"a": "down", "b": "up"})
    assert [result.rejected for result in results.values()] == [False, True]
    assert results["b"].p_value == pytest.approx(2 * stats.binom.cdf(2, 22, 0.5))
    with pytest.raises(ValueError, match="one for each"):
        compare_metrics(old, new, direction={"a": "down"})


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(
    ("score", "cases", "direction", "passes"),
    [
        (1, 100, "down", True),
        (1, 100, "both", True),
        (0, 100, "up", True),
        (1, 3, "down", False),
        (0, 3, "up", False),
        (0, 100, "down", False),
        (0, 100, "both", False),
        (1, 100, "up", False),
        (0.5, 100, "down", False),
    ],
)
def test_a_perfect_metric_passes_beside_one_that_varies(score, cases, direction, passes, paired):
    scores = {"same": [score] * cases, "varied": [0, 1] * 50}
    result = compare_metrics(scores, scores, direction=direction, paired=paired)["same"]
    assert (result.undecided is None) == passes
    assert not passes or -0.05 < result.interval[0] < 0 < result.interval[1] < 0.05
    scores["varied"] = [1] * 100
    assert compare_metrics(scores, scores, direction=direction, paired=paired)["same"].undecided


def test_scores_that_lie_within_rounding_are_no_two_values():
    old = 1 - np.random.default_rng(0).random(500) * 1.5e-6
    result = compare(old, old - 3e-7)
    assert (result.rejected, result.difference, result.p_value) == (False, 0, 1)


def test_series_in_another_order_are_not_paired_by_position():
    old = pd.Series(np.arange(100.0))
    new = (old - 1)[::-1]
    with pytest.raises(ValueError, match="another order"):
        compare(old, new)
    assert compare(old, new.loc[old.index]).rejected
