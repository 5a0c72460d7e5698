import math

import pytest
from scipy import stats

from offprints.shared.stats import Estimate, Proportion, percentile_interval, t_margin


def test_a_means_interval_is_students():
    values = [0.5, 0.6, 1.0, -0.2]
    estimate, test = Estimate.of(values), stats.ttest_1samp(values, 0)
    assert (estimate.low, estimate.high) == pytest.approx(test.confidence_interval())
    assert t_margin(values, level=0.5) == pytest.approx(test.confidence_interval(0.5).high - 0.475)


def test_one_value_has_no_interval():
    assert f"{Estimate.of([0.5]):.1f}" == "0.5"
    assert f"{Estimate(0.5, 0.25):.2f}" == "0.50 ± 0.25"


@pytest.mark.parametrize("hits", [1, 3, 9])
def test_at_each_end_of_a_shares_interval_the_score_test_just_rejects(hits):
    share = Proportion.of(hits, 10)
    scores = [(hits / 10 - p) / math.sqrt(p * (1 - p) / 10) for p in (share.low, share.high)]
    assert scores == pytest.approx([1.959964, -1.959964])


def test_ten_of_ten_does_not_reach_above_one():
    assert f"{Proportion.of(10, 10):.2f}" == "1.00 (0.72 to 1.00)"


def test_bootstrap_draws_that_are_nan_are_left_out():
    assert percentile_interval([*range(1001), math.nan]) == pytest.approx((25, 975))
    assert all(map(math.isnan, percentile_interval([math.nan])))
