import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offprints.chipo_trl import chipo_loss


def loss_and_slopes(chosen, rejected, *, dtype=torch.float64, device="cpu", **options):
    pair = torch.tensor([chosen, rejected], dtype=dtype, device=device, requires_grad=True)
    loss = chipo_loss(pair[0], pair[1], **options)
    loss.backward()
    return loss.item(), *pair.grad.tolist()


@pytest.mark.parametrize(
    ("pair", "alpha", "gamma", "expected"),
    [
        ((1, -1), 1, 1, (0.499100, -0.146100, 0.053747)),
        ((-2, 3), 1, 1, (2.574289, -0.104881, 1.947865)),
        ((1, -1), 0.25, 0.1, (0.658507, -0.020308, 0.014216)),
        ((-30, -40), 1, 1, (0.313262, -0.026894, 0.026894)),
    ],
)
@pytest.mark.parametrize("overflow", ["tangent", "clamp", "none"])
def test_all_modes_give_the_worked_values_below_the_knee(
    pair, alpha, gamma, expected, overflow, device
):
    found = loss_and_slopes(
        *pair, device=device, beta=0.1, alpha=alpha, gamma=gamma, overflow=overflow
    )
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("pair", "expected"),
    [((0, 25), (218.387283, -0.2, 10.2)), ((1000, 1001), (10.200037, -10.199621, 10.199621))],
)
def test_the_tangent_gives_the_worked_values_beyond_the_knee(pair, expected):
    assert loss_and_slopes(*pair, beta=0.1) == pytest.approx(expected, abs=1e-6)


@given(st.floats(-20, 8), st.floats(-20, 8), st.floats(0.001, 2))
def test_the_link_is_the_derivative_of_the_mixed_divergence(chosen, rejected, beta):
    def generator(z):
        return (z - 1) ** 2 / 2 + z * mpmath.log(z)

    with mpmath.workdps(50):
        high, low = (mpmath.diff(generator, mpmath.exp(u)) for u in (chosen, rejected))
        expected = float(-mpmath.log(mpmath.sigmoid(beta * (high - low))))
    loss, *_ = loss_and_slopes(chosen, rejected, beta=beta, overflow="none")
    assert loss == pytest.approx(expected, rel=1e-9, abs=1e-12)


@given(st.floats(-1000, 1000), st.floats(-1000, 1000))
def test_alpha_zero_is_dpo(chosen, rejected):
    loss, *_ = loss_and_slopes(chosen, rejected, beta=0.1, alpha=0)
    assert loss == pytest.approx(math.log1p(math.exp(0.1 * (rejected - chosen))), rel=1e-9)


@pytest.mark.parametrize(("alpha", "gamma"), [(1, 1), (0.25, 0.1), (0, 1), (1, 0)])
def test_at_the_reference_it_is_dpo_with_beta_times_alpha_plus_gamma(alpha, gamma):
    slope = 0.1 * (alpha + gamma) / 2
    found = loss_and_slopes(0, 0, beta=0.1, alpha=alpha, gamma=gamma)
    assert found == pytest.approx((math.log(2), -slope, slope))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("overflow", ["tangent", "clamp"])
def test_loss_and_gradients_are_finite_up_to_a_thousand(overflow, dtype, device):
    values = torch.tensor([-1000, -89, -1, 0, 4.6, 12, 19.9, 20, 21, 89, 1000], device=device)
    pairs = torch.cartesian_prod(values, values).to(dtype).requires_grad_()
    losses = chipo_loss(*pairs.T, beta=0.1, overflow=overflow)
    losses.sum().backward()
    assert losses.dtype == torch.promote_types(dtype, torch.float32)
    assert losses.isfinite().all()
    # Below the clamp the true slope nears 4e7. In float16 that is inf, as a loss scaler expects.
    too_steep = (pairs > 11) & (pairs <= 20) & (overflow == "clamp" and dtype == torch.float16)
    assert pairs.grad[~too_steep].isfinite().all()


@pytest.mark.parametrize("pair", [(89, 0), (0, 89), (1000, 1000)])
def test_none_raises_on_overflow(pair):
    with pytest.raises(OverflowError, match="tangent"):
        loss_and_slopes(*pair, dtype=torch.float32, beta=0.1, overflow="none")


def test_the_papers_clamp_is_a_cliff():
    below, above = (loss_and_slopes(0, u, beta=0.1, overflow="clamp")[2] for u in (19.9, 20.1))
    assert below == pytest.approx(0.1 * (math.exp(19.9) + 1))
    assert above == pytest.approx(0.1)


@given(st.floats(-1000, 1000), st.floats(0, 1000), st.sampled_from([0.25, 1]), st.floats(0.01, 1))
def test_a_misranked_pair_has_a_bounded_gradient_that_never_vanishes(chosen, gap, alpha, beta):
    _, up, down = loss_and_slopes(chosen, chosen + gap, beta=beta, alpha=alpha)
    for slope in (-up, down):
        assert beta / 2 - 1e-9 <= slope <= alpha * 10 + beta * (alpha + 1) + 1e-9


@pytest.mark.parametrize("offset", [-1e-9, 0, 1e-9])
def test_the_slope_is_counted_once_at_the_knee(offset):
    *_, slope = loss_and_slopes(-500, math.log1p(100) + offset, beta=0.1)
    assert slope == pytest.approx(10.2)


def test_the_linear_term_survives_beside_a_huge_exponential_in_float32():
    loss, *_ = loss_and_slopes(25, 30, dtype=torch.float32, beta=0.1, overflow="clamp")
    assert loss == pytest.approx(math.log1p(math.exp(0.5)))


def test_the_outer_clip_acts_on_the_margin_after_beta_and_stops_its_gradient():
    assert loss_and_slopes(-2, 3, beta=0.1, margin_clip=2) == pytest.approx((2.126928, 0, 0))
    assert loss_and_slopes(-2, 3, beta=0.1, margin_clip=3) == loss_and_slopes(-2, 3, beta=0.1)


@pytest.mark.parametrize(
    "bad",
    [
        {"beta": 0},
        {"beta": math.nan},
        {"alpha": -1},
        {"gamma": math.inf},
        {"alpha": 0, "gamma": 0},
        {"overflow": "clip"},
        {"reward_range": 0},
        {"margin_clip": -1},
    ],
)
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        loss_and_slopes(0, 0, **{"beta": 0.1, **bad})


def test_unequal_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match="shapes"):
        chipo_loss(torch.zeros(3, 1), torch.zeros(3), beta=0.1)
