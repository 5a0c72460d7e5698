"""The losses' formulas, on a model that is only a vector of logits."""

import math

import numpy as np
import pytest
import torch

from offprints.geffect import Objective, token_weights
from offprints.geffect._math.losses import kl_terms, npo_terms, rmu_direction
from offprints.shared.errors import InputError

P, P0 = (torch.tensor(p, dtype=torch.float64) for p in ([0.5, 0.25, 0.25], [0.8, 0.1, 0.1]))
ANSWER = [0, 0, 1]
NOW, THEN = P.log()[ANSWER], P0.log()[ANSWER]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ga", (-0.097222, 0.291667)),
        ("wga", (-0.045139, 0.135417)),
        ("npo", (-0.288208, 0.864625)),
        ("tnpo", (-0.083944, 0.251832)),
        ("wtnpo", (-0.037012, 0.111035)),
    ],
)
def test_the_weights_give_the_effects_worked_out_by_hand(name, expected):
    slopes = torch.eye(3) - P  # Of each token's log-probability.
    push = token_weights(name, NOW, THEN, alpha=1, beta=1) @ slopes[ANSWER]
    push /= 1 if name == "npo" else 3
    effects = -slopes[ANSWER].mean(0) @ push, -slopes[2] @ push
    assert effects == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (("wga", {"alpha": 0}), ("ga", {})),
        (("tnpo", {"beta": 0}), ("ga", {})),
        (("wtnpo", {"alpha": 0}), ("tnpo", {})),
        (("wga", {}), ("wga", {"alpha": 5})),
        (("npo", {}), ("npo", {"beta": 0.5})),
        (("tnpo", {}), ("tnpo", {"beta": 4})),
        (("wtnpo", {}), ("wtnpo", {"alpha": 1.5, "beta": 4})),
    ],
)
def test_limits_and_defaults(left, right):
    found, expected = (token_weights(name, NOW, THEN, **options) for name, options in (left, right))
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("logp", [math.log(0.05), -2000.0])
def test_an_unchanged_token_has_weight_one_however_unlikely(logp):
    for name in ("tnpo", "npo"):
        assert token_weights(name, [logp], np.array([logp])).tolist() == [1.0]


def test_wga_lowers_even_a_token_that_is_nearly_forgotten():
    logp = torch.tensor([-3.0], requires_grad=True)  # Below exp(-1 / alpha).
    weights = token_weights("wga", logp)
    (weights * logp).sum().backward()
    assert not weights.requires_grad and weights.dtype == torch.float32
    assert logp.grad.item() == pytest.approx(math.exp(-15), rel=1e-5)


def test_npo_has_the_value_and_gradient_of_its_loss():
    assert npo_terms(NOW, THEN, 1.0).sum() == pytest.approx(1.362718, abs=1e-6)
    assert npo_terms(NOW, NOW, 0.3).sum() == pytest.approx(2 / 0.3 * math.log(2))
    found = torch.func.grad(lambda now: npo_terms(now, THEN, 0.3).sum())(NOW)
    loss = torch.func.grad(lambda now: 2 / 0.3 * (0.3 * (now - THEN).sum()).exp().log1p())
    torch.testing.assert_close(found, loss(NOW))


def test_kl_is_from_the_original_and_allows_impossible_tokens():
    original = torch.tensor([[0.9, 0.1, 0.0]], dtype=torch.float64)
    expected = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.25)
    assert kl_terms(P.log()[None], original.log()).item() == pytest.approx(expected)


def test_rmus_direction_is_normalised_only_on_request():
    plain, unit = (rmu_direction(3000, unit=unit, seed=0) for unit in (False, True))
    assert plain.min() >= 0 and plain.norm() == pytest.approx(math.sqrt(1000), rel=0.03)
    torch.testing.assert_close(unit, plain / plain.norm())
    assert not plain.equal(rmu_direction(3000, unit=False, seed=1))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("po", NOW, THEN), "no token weights"),
        (("npo", NOW, None), "reference_logps"),
        (("tnpo", NOW, THEN[:1]), "reference_logps"),
        (("ga", NOW[None], None), "one answer"),
    ],
)
def test_bad_weights_are_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        token_weights(*arguments)


@pytest.mark.parametrize(
    "text", ["ga", "wtnpo:alpha=1,beta=0.25", "npo:normalise=tokens", "rmu:layer=0,unit=true"]
)
def test_an_objective_is_written_as_it_is_read(text):
    assert str(Objective.of(text.upper())) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dpo", "no objective"),
        ("ga:alpha=1", "wga or wtnpo"),
        ("wga:alpha=-1", "finite number of at least 0"),
        ("wga:alpha=nan", "finite number of at least 0"),
        ("wga:alpha", "cannot read"),
        ("rmu:unit=maybe", "cannot read"),
        ("npo:beta=0", "divides"),
        ("ga:normalise=batch", "one of tokens, examples"),
    ],
)
def test_a_bad_objective_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        Objective.of(text)
