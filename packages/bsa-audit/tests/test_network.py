"""The paper's test."""

import math

import numpy as np
import pytest
import torch

from offprints.bsa_audit import Audit, Tolerance, calibrate
from offprints.bsa_audit._method.network import Witness, estimate_distance, log_factors


def shifted(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.beta(2, 5, size), rng.beta(4, 5, size)


def network(**options):
    return Audit(bettor="network", **options)


def test_the_papers_wealth_by_hand():
    pairs = torch.tensor([[0.9, 0.1], [0.8, 0.4], [0.3, 0.5]], dtype=torch.float64)[..., None]
    gains = log_factors(lambda scores: 0.8 * (scores - 0.5), pairs) - 0.05
    assert gains.cumsum(0).exp().tolist() == pytest.approx([1.560016, 1.958792, 1.565139], abs=1e-6)


def test_it_finds_a_shift_in_batches_of_100():
    audit = network().update(*shifted(450))
    assert audit.rejected_at in (200, 300)
    assert (audit.history[:99] == 0).all() and audit.log_wealth == audit.history[399]
    assert "rose" in audit.verdict().change.description


def test_the_toll_is_paid_for_each_pair():
    scores = shifted(300)
    assert network(epsilon=0.01).update(scores[0], scores[0]).log_wealth == -3
    free, taxed = (network(epsilon=epsilon).update(*scores) for epsilon in (0, 0.02))
    assert taxed.log_wealth == pytest.approx(free.log_wealth - 6)
    bound = free.lower_bound
    assert network(epsilon=bound - 1e-9).update(*scores).rejected
    assert not network(epsilon=bound + 1e-9).update(*scores).rejected


def test_each_batch_is_scored_by_a_network_that_has_not_seen_it(monkeypatch):
    fits = []
    monkeypatch.setattr(Witness, "fit", lambda _, *sets: fits.append(sets[:2]))
    rows = np.arange(450) / 1000
    network().update(rows, rows)
    spans = [[(round(pairs[0, 0, 0] * 1000), len(pairs)) for pairs in sets] for sets in fits]
    assert spans == [[(0, 80), (80, 20)], [(0, 100), (100, 100)], [(0, 200), (200, 100)]]


@pytest.mark.parametrize("row", [0, 150])
def test_a_fair_coin_between_a_pair_and_its_swap_is_a_fair_bet(row):
    baseline, audited = shifted(row // 100 * 100 + 100)

    def wealth(first, second):
        baseline[row], audited[row] = first, second
        return math.exp(network().update(baseline, audited).log_wealth)

    one, other = wealth(0.1, 0.9), wealth(0.9, 0.1)
    assert one != pytest.approx(other, rel=1e-3)
    assert (one + other) / 2 == pytest.approx(wealth(0.5, 0.5), rel=1e-9)


def test_a_saturated_network_never_loses_all():
    witness = Witness(1, seed=0)
    with torch.no_grad():
        witness.net[-1].bias -= witness.net(torch.tensor([[0.0], [1.0]])).mean()
        for weight in witness.net[-1].parameters():
            weight *= 1e6
    gaps = witness.gaps(np.array([[[0.0], [1.0]], [[1.0], [0.0]]]))
    assert -1 < gaps.min() < -0.9999


def test_chunks_saving_and_the_callers_mode_change_not_a_bit(tmp_path):
    baseline, audited = (scores.reshape(-1, 2) for scores in shifted(800))
    state = torch.get_rng_state()
    whole, parts = network(seed=3).update(baseline, audited), network(seed=3)
    for rows in np.split(np.arange(400), [30, 100, 250]):
        with torch.inference_mode(), torch.autocast("cpu"):
            parts.update(baseline[rows], audited[rows]).save(tmp_path / "state")
            parts = Audit.load(tmp_path / "state")
    assert (parts.history == whole.history).all()
    assert (torch.get_rng_state() == state).all()
    assert network(seed=4).update(baseline, audited).log_wealth != whole.log_wealth


def test_the_papers_estimate_is_that_of_the_best_stake_and_not_the_distance():
    """For rates of 0.3 and 0.7, the best stake is 0.4 / 0.58, and the distance is 0.4."""
    rng = np.random.default_rng(0)
    pairs = (rng.random((14_000, 2, 1)) < [[0.3], [0.7]]).astype(float)
    found = estimate_distance(pairs, 4000, 10_000, rng)
    assert found == pytest.approx(0.4 / 0.58 * 0.4, abs=0.025)


def test_a_tolerance_keeps_its_scale(tmp_path):
    scores = shifted(300)
    calibrate(*scores, bettor="network", repeats=2).save(tmp_path / "tolerance.json")
    papers, ours = Tolerance.load(tmp_path / "tolerance.json"), calibrate(*scores)
    assert 0 < papers.epsilon < ours.epsilon
    assert network(epsilon=papers).epsilon == papers.epsilon
    for bettor, tolerance in (("mixture", papers), ("network", ours)):
        with pytest.raises(ValueError, match="scale"):
            Audit(epsilon=tolerance, bettor=bettor)
    with pytest.raises(ValueError, match="dimensions"):
        Audit(epsilon=ours).update(np.zeros((3, 2)), np.zeros((3, 2)))


def test_scores_may_be_tensors(device):
    scores = torch.rand(2, 50, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert Audit().update(*scores).log_wealth == Audit().update(*scores.tolist()).log_wealth
