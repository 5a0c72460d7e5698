"""The scores, against closed forms and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy import linalg, special, stats

from offprints.sahara import ships, subspace_angle
from offprints.sahara._math.scores import margin, ratio_of_means, token_log_odds


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_ships_has_the_intact_model_first():
    peaked, flat = torch.tensor([2.0, 0.0, 0.0]), torch.zeros(3)
    assert ships(peaked, flat).item() == pytest.approx(0.433040, abs=1e-6)
    assert ships(flat, peaked).item() == pytest.approx(0.474266, abs=1e-6)


def test_ships_is_scipys_relative_entropy(device):
    logits, ablated = 5 * random(4, 30), 5 * random(3, 4, 30, seed=1)
    expected = stats.entropy(special.softmax(logits, -1), special.softmax(ablated, -1), axis=-1)
    found = ships(logits.to(device), ablated.to(device))
    assert found.cpu().numpy() == pytest.approx(expected, rel=1e-12)


def test_ships_sees_tiny_probabilities_and_skips_impossible_tokens():
    assert ships(torch.tensor([0.0, -200]), torch.tensor([-200.0, 0])).item() == pytest.approx(200)
    assert ships([0, 0, -math.inf], [0, 0, -math.inf]) == 0
    assert ships([0, 0, -math.inf], [0, 0, 0]).item() == pytest.approx(math.log(1.5))
    assert ships([0, -800], [0, -math.inf]) == math.inf


def test_ships_loses_nothing_more_in_half_precision():
    logits, ablated = random(500).bfloat16(), (random(500) + 0.01 * random(500, seed=1)).bfloat16()
    assert ships(logits, ablated) == ships(logits.double(), ablated.double()) > 0


def test_the_margin_is_the_log_odds_of_two_sets():
    chances = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64).log()
    assert margin(chances[[0, 3]], chances[[1]]).exp().item() == pytest.approx(0.5 / 0.2)
    assert margin(chances[[0, 2]], None).exp().item() == pytest.approx(0.4 / 0.6)
    odds = token_log_odds(chances.expand(2, 4) + 7, torch.tensor([3, 0])).exp()
    assert odds.tolist() == pytest.approx([0.4 / 0.6, 0.1 / 0.9])


def test_the_interval_of_a_ratio_covers_the_truth():
    generator, covered = torch.Generator().manual_seed(0), 0
    for shared, own in torch.randn(1000, 2, 12, generator=generator):
        ratio = ratio_of_means((2.8 + 0.5 * shared + own).tolist(), (4 + shared).tolist())
        covered += ratio.low <= 0.7 <= ratio.high
    assert 930 <= covered <= 970


@pytest.mark.parametrize(
    ("ablated", "between_prompts", "between_features"),
    [([[4, 0], [3, 0]], 16.2602, 0), ([[0, 3], [0, 4]], 0, 90)],
)
def test_the_papers_angle_is_between_prompts(ablated, between_prompts, between_features):
    hidden = [[3, 0], [4, 0]]
    assert subspace_angle(hidden, ablated) == pytest.approx(between_prompts, abs=1e-4)
    assert subspace_angle(hidden, ablated, space="features") == pytest.approx(between_features)


@pytest.mark.parametrize("shape", [(9, 12), (14, 12)])
@pytest.mark.parametrize("rank", [1, 2, 5])
@pytest.mark.parametrize("space", ["prompts", "features"])
def test_the_angle_is_the_sum_of_scipys(shape, rank, space, device):
    pair = random(*shape), random(*shape, seed=1)
    bases = [linalg.svd(hidden if space == "prompts" else hidden.T)[0][:, :rank] for hidden in pair]
    found = subspace_angle(*(hidden.to(device) for hidden in pair), rank=rank, space=space)
    assert found == pytest.approx(np.degrees(linalg.subspace_angles(*bases)).sum(), rel=1e-9)


def test_the_papers_angle_ignores_scale_and_a_rotation_of_the_features():
    hidden, rotation = random(6, 8), torch.linalg.qr(random(8, 8, seed=1)).Q
    assert subspace_angle(hidden, -3 * hidden @ rotation, rank=2) < 1e-9


def test_the_papers_angle_is_zero_when_the_subspace_is_everything():
    assert subspace_angle(random(1, 8), random(1, 8, seed=1)) == 0
    assert subspace_angle(random(3, 8), random(3, 8, seed=1), rank=3) == 0


def test_a_tiny_angle_keeps_its_digits():
    hidden, turned = torch.tensor([[1.0], [0.0]]), torch.tensor([[1.0], [2.0**-30]])
    assert subspace_angle(hidden, turned) == pytest.approx(math.degrees(2**-30), rel=1e-6)


def test_a_tie_at_the_cut_gets_a_warning(caplog):
    hidden = torch.diag(torch.tensor([3.0, 2.0, 1.999]))
    subspace_angle(hidden, hidden, rank=1)
    assert not caplog.text
    subspace_angle(hidden, hidden, rank=2)
    assert "rank 2" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ships(torch.zeros(3), torch.zeros(1)), "end in the vocabulary"),
        (lambda: ships(torch.zeros(2, 5), torch.zeros(3, 5)), "must agree"),
        (lambda: subspace_angle(random(2, 3, 4), random(2, 3, 4)), "prompts, width"),
        (lambda: subspace_angle(random(3, 4), random(2, 4)), "have shapes"),
        (lambda: subspace_angle(random(3, 4), random(3, 4), rank=4), "from 1 to 3"),
        (lambda: subspace_angle(random(3, 4), random(3, 4), rank=0), "`rank` is 0"),
        (lambda: subspace_angle(random(3, 4), random(3, 4) / 0), "not finite"),
        (lambda: subspace_angle(random(3, 4), random(3, 4), space="U"), "prompts, features"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
