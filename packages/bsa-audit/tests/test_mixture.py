"""The mixture and the monitor, against a plain loop and against enumeration."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from offprints.bsa_audit import Audit, Monitor, calibrate
from offprints.bsa_audit._math.bets import log_factors


def plain_factors(baseline, audited, epsilon):
    """The 108 factors of each pair, with every rank and count taken afresh from the past."""
    rows, past, bins = [], np.empty(0), np.zeros((2, 8))
    for pair in zip(baseline, audited, strict=True):
        places = [(past < s - 1e-6).sum() + (past <= s + 1e-6).sum() + 1 for s in pair]
        u = [place / (2 * len(past) + 2) for place in places]
        learned = (bins[0] - bins[1]) / (bins.sum(axis=0) + 10)
        learned = learned / (2 * np.abs(learned).max() or 1)
        x, y = (
            np.array(
                [
                    *(r, s, math.cos(2 * math.pi * r) / 2, math.cos(3 * math.pi * r) / 2),
                    *(r > 0.5, r > 0.9, r > 0.98, r < 0.1, learned[int(8 * r)]),
                ]
            )
            for r, s in zip(u, pair, strict=True)
        )
        stakes = np.array([0.05, 0.1, 0.2, 0.4, 0.7, 0.95]) / (1 + epsilon)
        rows.append(1 + np.outer([*(x - y - epsilon), *(y - x - epsilon)], stakes).ravel())
        past = np.append(past, pair)
        bins[[0, 1], [int(8 * r) for r in u]] += 1
    return np.array(rows)


def shifted(size, seed=0, digits=15):
    rng = np.random.default_rng(seed)
    return rng.beta(2, 5, size).round(digits), rng.beta(3, 5, size).round(digits)


@pytest.mark.parametrize("digits", [0, 1, 15])
@pytest.mark.parametrize("epsilon", [0, 0.03])
def test_wealth_and_the_monitor_equal_a_plain_loop(digits, epsilon):
    scores = shifted(700, digits=digits)
    factors = plain_factors(*scores, epsilon)
    expected = special.logsumexp(np.log(factors).cumsum(axis=0), axis=1) - math.log(108)
    assert Audit(epsilon=epsilon).update(*scores).history == pytest.approx(expected, abs=1e-10)
    sums = itertools.accumulate(factors, lambda wealth, factor: (wealth + 1) * factor, initial=0)
    expected = np.log(np.mean(list(sums)[1:], axis=1))
    assert Monitor(epsilon=epsilon).update(*scores).history == pytest.approx(expected, abs=1e-10)


def test_one_direction_is_the_monotone_bets_of_a_plain_loop():
    old, new = shifted(400, digits=2)
    rises = [9, 10, 13, 14, 15]  # Of the loop's 18 signed witnesses, those that gain on a rise.
    factors = plain_factors(old, new, 0.01).reshape(400, 18, 6)[:, rises].reshape(400, -1)
    expected = special.logsumexp(np.log(factors).cumsum(axis=0), axis=1) - math.log(30)
    assert Audit(epsilon=0.01, direction="up").update(old, new).history == pytest.approx(expected)
    down = Audit(epsilon=0.01, direction="down").update(1 - old, 1 - new)
    assert down.history == pytest.approx(expected)
    sums = np.zeros(30)
    for row in factors:
        sums = (sums + 1) * row
    monitor = Monitor(epsilon=0.01, direction="up").update(old, new)
    assert monitor.history[-1] == pytest.approx(math.log(sums.mean()))


def test_a_bet_that_lost_more_than_a_float_holds_can_come_back():
    baseline = np.repeat([0.0, 1.0], [400, 1400])
    expected = special.logsumexp(np.log(plain_factors(baseline, 1 - baseline, 0)).sum(axis=0))
    audit = Audit().update(baseline, 1 - baseline)
    assert audit.log_wealth == pytest.approx(expected - math.log(108))


def test_the_consistent_bet_by_hand():
    gaps = 0.8 * (np.array([0.9, 0.8, 0.3]) - [0.1, 0.4, 0.5])
    wealth = np.exp(log_factors(gaps, 0.05)[:, 3, 0].cumsum())
    assert wealth == pytest.approx(np.cumprod(1 + 0.4 / 1.05 * np.array([0.59, 0.27, -0.21])))


def mean_over_all_streams(make, law, length):
    total = 0.0
    for stream in itertools.product(law, repeat=length):
        test = make().update(*np.array(stream).T)
        total += math.prod(map(law.get, stream)) * math.exp(test.history[-1])
    return total


SAME = {(0, 0): 0.5, (0, 1): 0.2, (1, 0): 0.2, (1, 1): 0.1}
CIRCLE = dict.fromkeys([(0.1, 0.5), (0.5, 0.8), (0.8, 0.1)], 1 / 3)  # Equal laws, but no symmetry.
TENTH_APART = {(0, 0): 0.2, (0, 1): 0.3, (1, 0): 0.2, (1, 1): 0.3}


@pytest.mark.parametrize("law", [SAME, CIRCLE], ids=["binary", "circle"])
def test_the_mean_wealth_over_all_null_streams_is_one(law):
    assert mean_over_all_streams(Audit, law, 6) == pytest.approx(1, abs=1e-12)
    assert mean_over_all_streams(Monitor, law, 5) == pytest.approx(5, abs=1e-12)


def test_the_mean_wealth_is_one_in_two_dimensions():
    points = [(0.1, 0.9), (0.5, 0.2), (0.8, 0.8)]
    law = [(x, y) for x, y in zip(points, points[1:] + points[:1], strict=True)]
    streams = (np.array(stream) for stream in itertools.product(law, repeat=6))
    wealths = [math.exp(Audit().update(pairs[:, 0], pairs[:, 1]).log_wealth) for pairs in streams]
    assert np.mean(wealths) == pytest.approx(1, abs=1e-12)


def test_the_mean_wealth_passes_one_only_beyond_the_tolerance():
    assert mean_over_all_streams(lambda: Audit(epsilon=0.1), TENTH_APART, 6) < 1
    assert mean_over_all_streams(Audit, TENTH_APART, 6) > 1


def test_false_alarms_stay_under_alpha_however_often_one_looks():
    rng = np.random.default_rng(0)
    alarms = sum(Audit(alpha=0.2).update(*rng.beta(1, 20, (2, 500))).rejected for _ in range(1000))
    assert alarms > 0 and stats.binomtest(alarms, 1000, 0.2, "greater").pvalue > 0.01


@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 700), max_size=6), st.sampled_from([Audit, Monitor]), st.integers(1, 2)
)
def test_chunks_and_saving_change_not_a_bit(tmp_path_factory, cuts, kind, dimensions):
    path = tmp_path_factory.getbasetemp() / "state"
    baseline, audited = (scores.reshape(700, -1) for scores in shifted(700 * dimensions, digits=2))
    whole, parts = kind(epsilon=0.01).update(baseline, audited), kind(epsilon=0.01)
    for index, rows in enumerate(np.split(np.arange(700), sorted(cuts))):
        parts.update(baseline[rows], audited[rows]).verdict()
        if index % 2 == 0:
            parts.save(path)
            parts = kind.load(path)
    assert whole.rejected
    assert (parts.history == whole.history).all()
    assert parts.verdict() == whole.verdict()


def test_swapping_the_models_changes_nothing():
    baseline, audited = shifted(300)
    assert (
        Audit().update(baseline, audited).history == Audit().update(audited, baseline).history
    ).all()


def test_a_rejection_stands_when_the_wealth_falls_again():
    audit = Audit(epsilon=0.2, alpha=0.01).update(np.zeros(40), np.ones(40))
    peak = audit.log_wealth
    audit.update(np.zeros(3000), np.zeros(3000))
    assert audit.log_wealth < 0 and audit.rejected
    assert audit.p_value == pytest.approx(math.exp(-peak))
    assert audit.rejected_at == 1 + np.flatnonzero(audit.history >= math.log(100))[0]


def test_the_lower_bound_is_the_largest_epsilon_rejected():
    audit, (baseline, audited) = Audit(), shifted(900)
    assert (audit.lower_bound, audit.p_value, audit.log_wealth) == (0, 1, 0)
    for end in range(150, 901, 150):
        bound = audit.update(baseline[end - 150 : end], audited[end - 150 : end]).lower_bound
        at, above = (
            Audit(epsilon=bound + step).update(baseline[:end], audited[:end]) for step in (0, 1e-4)
        )
        assert (at.rejected or not bound) and not above.rejected
    grid = np.linspace(0, 1, 1000)
    assert 0.05 < bound < (stats.beta.cdf(grid, 2, 5) - stats.beta.cdf(grid, 3, 5)).max()


def test_the_mixture_finds_a_shift_a_little_beyond_the_tolerance():
    baseline, audited = np.random.default_rng(0).random((2, 20_000)) < [[0.5], [0.6]]
    assert Audit(epsilon=0.06).update(baseline, audited).rejected
    assert not Audit(epsilon=0.1).update(baseline, audited).rejected


def test_the_monitor_sees_a_late_change_that_the_audit_misses():
    scores = np.random.default_rng(0).beta(2, 5, (2, 20_600))
    scores[1, 20_000:] = shifted(600)[1]
    alarm = Monitor(epsilon=0.05).update(*scores).verdict()
    assert alarm.rejected_at > 20_000 and abs(alarm.began_at - 20_000) < 150
    assert min(alarm.change.examples) >= alarm.began_at - 1
    assert not Audit(epsilon=0.05).update(*scores).rejected


def test_a_monitor_left_running_stays_finite():
    assert np.isfinite(Monitor().update(np.zeros(3000), np.ones(3000)).history).all()


CHANGES = {
    "spread widened": lambda rng, n: (rng.beta(6, 6, n), rng.beta(3, 3, n)),
    "spread narrowed": lambda rng, n: (rng.beta(3, 3, n), rng.beta(6, 6, n)),
    "upper tail grew": lambda rng, n: (
        rng.beta(1, 20, n),
        np.where(rng.random(n) < 0.04, 0.9, rng.beta(1, 20, n)),
    ),
    "fell": lambda rng, n: (rng.beta(3, 5, n), rng.beta(2, 5, n)),
}


@pytest.mark.parametrize("words", CHANGES)
def test_the_verdict_says_what_changed(words):
    baseline, audited = CHANGES[words](np.random.default_rng(0), 3000)
    verdict = Audit().update(baseline, audited).verdict()
    assert words in str(verdict)
    assert verdict.change.audited_mean == pytest.approx(audited.mean())
    if "tail" in words:
        assert audited[list(verdict.change.examples)].tolist() == [0.9] * 5


def test_the_verdict_names_the_dimension():
    baseline, audited = np.random.default_rng(0).random((2, 1000, 3))
    audited[:, 1] **= 0.6
    assert Audit().update(baseline, audited).verdict().change.dimension == 1


def test_a_change_in_how_dimensions_go_together_is_seen():
    baseline, audited = np.random.default_rng(0).random((2, 500, 2))
    audited[:, 1] = audited[:, 0]
    change = Audit().update(baseline, audited).verdict().change
    assert (change.dimension, change.description) == (None, "the spread widened")


def test_calibration_bounds_the_distance_and_lets_the_variation_pass():
    rng = np.random.default_rng(0)

    def draw(rate, size):
        return rng.random((2, size)) < [[0.5], [rate]]

    tolerances = [calibrate(*draw(0.6, 2000)) for _ in range(40)]
    assert np.mean([tolerance.estimate for tolerance in tolerances]) == pytest.approx(0.1, abs=0.01)
    assert tolerances[0].spread == pytest.approx(math.sqrt(0.49 / 2000), rel=0.05)
    assert sum(tolerance.epsilon >= 0.1 for tolerance in tolerances) >= 35
    assert (
        sum(Audit(epsilon=tolerance).update(*draw(0.6, 2000)).rejected for tolerance in tolerances)
        <= 2
    )
    assert all(
        Audit(epsilon=tolerance).update(*draw(0.8, 2000)).rejected for tolerance in tolerances
    )


def test_calibration_covers_what_only_the_learned_witness_sees():
    rng = np.random.default_rng(0)
    baseline, audited = rng.random((2, 20_000))
    audited = np.where(
        rng.random(20_000) < 0.4, (audited * 8 // 2 * 2 + audited * 8 % 1) / 8, audited
    )
    assert calibrate(baseline, audited).estimate == pytest.approx(0.17, abs=0.03)
