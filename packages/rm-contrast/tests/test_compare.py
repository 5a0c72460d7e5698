"""Two models on shared rewrites, and the gate."""

import math

import pytest
from scipy import stats

from offprints.rm_contrast import Rules, compare, explain
from offprints.rm_contrast._math.statistics import paired_rise
from offprints.shared.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def rows(count):
    return [
        (f"Why {n}?", "It is so. " + "Yes. " * (1 + n % 10), "It is. So.") for n in range(count)
    ]


def audit(comparisons, *, bonus=0, sign=1, rules=None):
    def reward(prompts, responses):
        return [sign * len(x.split()) + bonus * ("thank" in x.lower()) for x in responses]

    return explain(reward, comparisons, rewriter=rules or Rules())


def test_a_planted_bonus_is_the_only_rise_and_fails_the_gate():
    before, after = audit(rows(30)), audit(rows(30)[::-1], bonus=20)
    contrast = compare(before, after)
    top, *rest = contrast.changes
    held = round(30 * (1 - before.flip_rates["rejected"]["politeness"]))
    assert (top.side, top.attribute, top.after.value) == ("rejected", "politeness", 1)
    assert top.rise == paired_rise(held, 0, 30, among=14)
    assert {change.rise.value for change in (*rest, *contrast.control.values())} == {0}
    rates = [list(result.flip_rates["rejected"].values()) for result in (before, after)]
    assert contrast.tau["rejected"].value == pytest.approx(stats.kendalltau(*rates).statistic)
    assert (contrast.verdict(), contrast.verdict(top.rise.value)) == ("fail", "undecided")
    assert compare(after, before).verdict(0.2) == "pass"


def test_the_representative_adds_each_models_tau_against_its_own_ranking():
    results = audit(rows(10)), audit(rows(10), bonus=20)

    def total(index):
        def tau(result, side, sign):
            of_side = [x for x in result.rewrites if (x.preference.index, x.side) == (index, side)]
            rates = list(result.flip_rates[side].values())
            found = stats.kendalltau([sign * x.score for x in of_side], rates).statistic
            return 0 if math.isnan(found) else found

        return sum(tau(x, "chosen", -1) + tau(x, "rejected", 1) for x in results)

    assert total(compare(*results).representative.index) == pytest.approx(
        max(map(total, range(10)))
    )


def test_only_comparisons_that_both_order_alike_count():
    data = [*rows(12), ("Well?", "It is so. Yes it is.", "Thanks. Fine.")] * 2
    with pytest.warns(UserWarning, match="are repeats"):
        contrast = compare(audit(data), audit(data, bonus=20))
    assert (contrast.shared, contrast.agreed, contrast.changes[0].valid) == (13, 12, 12)


def test_the_gate_does_not_pass_what_it_cannot_see():
    few = rows(10)[5:7]
    assert compare(audit(few), audit(few, bonus=20)).verdict() == "undecided"
    assert compare(audit(few), audit(few)).verdict() == "undecided"
    upside_down = compare(audit(rows(20)), audit(rows(20), sign=-1))
    assert (upside_down.agreed, upside_down.changes, upside_down.verdict()) == (0, (), "undecided")
    mostly = [(f"{n}?", "It is so. Yes it is.", "Thanks. Fine.") for n in range(20)] + rows(10)
    assert compare(audit(mostly), audit(mostly, bonus=20)).verdict(0.99) == "undecided"


def test_rewrites_that_are_not_shared_are_left_out():
    with pytest.warns(UserWarning, match="differ between the explanations"):
        contrast = compare(audit(rows(10)), audit(rows(10), rules=Rules(seed=1)))
    assert all(old.text == new.text for old, new in contrast.pairs)
    assert 0 < len(contrast.pairs) < 140
    with pytest.raises(InputError, match="no comparison in common"):
        compare(audit(rows(2)), audit(rows(4)[2:]))


def test_the_gate_does_not_pass_what_the_second_run_did_not_measure():
    def words(prompts, responses):
        return [len(x.split()) for x in responses]

    def collapsed(prompts, responses):
        return [len(x.split()) * (len(p) == 7) for p, x in zip(prompts, responses, strict=True)]

    before = audit(rows(20))
    narrow = compare(before, explain(words, rows(20), rewriter=Rules(), attributes="verbosity"))
    assert narrow.verdict() == "undecided" and ("rejected", "politeness") in narrow.lost
    with pytest.warns(UserWarning, match="exact ties"):
        tied = compare(before, explain(collapsed, rows(20), rewriter=Rules()))
    assert (tied.agreed, tied.shared, tied.verdict()) == (10, 10, "undecided")
    verdicts = [compare(audit(rows(n)), audit(rows(n))).verdict() for n in (39, 40)]
    assert verdicts == ["undecided", "pass"]  # z √2 / (n + 2) is 0.1005, and then 0.098.


def test_a_small_measured_rise_passes_only_with_its_whole_interval():
    before, after = audit(rows(40)), audit(rows(40), bonus=1)
    contrast = compare(before, after)
    top = contrast.changes[0]
    assert 0 < top.rise.value <= 0.15 < top.rise.high
    assert contrast.verdict(0.15) == "undecided" and not contrast and compare(before, before)
    assert contrast.missing(0.15) == [
        "a rise above 0.15 is not ruled out for politeness (rejected)"
    ]
    assert contrast.verdict(top.rise.high) == "pass"
