"""The toy models against closed forms, and the rules against the toy models."""

import math

import numpy as np
import pytest

from offprints.gammascale import plateau_steps, scale_lr, toy_catapult, toy_critical_lr, toy_descent
from offprints.gammascale._math.toy import toy_plateau
from offprints.shared.errors import InputError


@pytest.mark.parametrize(("gamma", "rate"), [(0.01, 2.192934e-5), (1, 0.0881889), (1e3, 22.192627)])
def test_descent_settles_just_below_the_critical_rate_and_not_above(gamma, rate):
    assert toy_critical_lr(gamma=gamma, depth=3) == pytest.approx(rate, rel=1e-6)
    below, above = (toy_descent(f * rate, gamma=gamma, depth=3, steps=2000) for f in (0.98, 1.02))
    assert below.losses[-1] < 1e-20
    assert below.weights[-1, 0] == pytest.approx((1 + gamma) ** (1 / 3))
    assert above.losses[-1] > 1e-4


def test_two_steps_by_hand():
    run = toy_descent(0.05, gamma=1, depth=3, steps=2)
    assert run.weights[:, 0] == pytest.approx([1, 1.15, 1.2450464])
    assert (run.outputs[0], run.losses[0], run.diverged) == (0, 0.5, False)


@pytest.mark.parametrize("gamma", [1e-2, 1e-3, 1e-4])
def test_lazy_cross_entropy_oscillates_from_gamma_squared_and_overflows_at_gamma(gamma):
    def run(rate):
        return toy_descent(rate, gamma=gamma, depth=3, steps=1500, loss="cross-entropy")

    critical = toy_critical_lr(gamma=gamma, depth=3, loss="cross-entropy")
    assert critical == pytest.approx(1.130258 * gamma**2, rel=2 * gamma)
    settled = run(0.9 * critical)
    assert settled.outputs[-1] == pytest.approx(1)
    assert settled.losses[-1] == pytest.approx(math.log(1 + math.e) - math.e / (1 + math.e))
    assert np.ptp(run(2 * critical).outputs[-2:]) > 1
    assert not run(0.3 * gamma).diverged
    assert run(2 * gamma).diverged


@pytest.mark.parametrize(("gamma", "steps", "tau"), [(1e4, 1555, 0.32074), (1e6, 7441, 0.33071)])
def test_the_plateau_ends_at_a_third_in_rescaled_time(gamma, steps, tau):
    rate = 0.02 * toy_critical_lr(gamma=gamma, depth=3)
    run = toy_descent(rate, gamma=gamma, depth=3, steps=steps + 10)
    assert np.argmax(run.outputs > 0.5) == steps
    assert toy_plateau(gamma, 3) == pytest.approx(tau, rel=5e-3)


def test_two_weights_catapult_between_two_and_four():
    calm, thrown, lost = (toy_catapult(f * 1e-4, gamma=0.01, steps=2000) for f in (1.5, 3, 4.3))
    assert calm.losses.max() == 0.5
    assert thrown.losses.max() == pytest.approx(408.86, abs=0.01)
    assert thrown.losses[-1] < 1e-20
    assert lost.diverged


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gamma": 1}, 0.5),
        ({"gamma": 0.01}, 0.5e-4),
        ({"gamma": 1000}, 50),
        ({"gamma": 0.01, "optimizer": "adam"}, 0.005),
        ({"gamma": 1000, "optimizer": "adam"}, 5),
        ({"gamma": 1000, "optimizer": "sign"}, 5),
        ({"gamma": 0.1, "base_gamma": 1000}, 0.5e-4),
        ({"gamma": 1e5, "depth": 2.5}, 5000),
    ],
)
def test_the_rule_by_hand(options, expected):
    assert scale_lr(0.5, **{"depth": 3} | options) == pytest.approx(expected)


@pytest.mark.parametrize("depth", [1, 2, 3, 6])
@pytest.mark.parametrize("gamma", [1e-6, 1e8])
def test_the_rule_keeps_the_toys_distance_from_instability(depth, gamma):
    share = scale_lr(1, gamma=gamma, depth=depth) / toy_critical_lr(gamma=gamma, depth=depth)
    assert share == pytest.approx(depth**2 / 2, rel=1e-4)


@pytest.mark.parametrize("depth", [2, 3, 4])
@pytest.mark.parametrize("gamma", [0.01, 100, 1e4])
def test_the_predicted_plateau_is_that_of_slow_descent(depth, gamma):
    def steps(gamma):
        rate = scale_lr(0.01 / depth**2 / (1 if gamma > 1 else 10), gamma=gamma, depth=depth)
        run = toy_descent(rate, gamma=gamma, depth=depth, steps=25_000 if gamma > 100 else 3000)
        return np.argmax(run.outputs > 0.5) / (1 if gamma > 1 else 10)

    expected = plateau_steps(steps(10), gamma=gamma, depth=depth, base_gamma=10)
    assert steps(gamma) == pytest.approx(expected, rel=0.03)


def test_a_sign_like_plateau_levels_off():
    # w has to go from 1 to √(1 + γ/2), in steps of √γ.
    found = plateau_steps(10, gamma=48, depth=2, optimizer="adam", base_gamma=16)
    assert found == pytest.approx(10 * (4 / 48**0.5) / (2 / 4))


@pytest.mark.parametrize(
    "bad",
    [
        *({"gamma": value} for value in (0, -1, math.nan, math.inf, True, "1", 1e-200)),
        *({"depth": value} for value in (0, 0.5, None)),
        {"lr": -1},
        {"optimizer": "lion"},
        {"widen": 2},
        {"widen": 2, "layer": "last"},
    ],
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(InputError):
        scale_lr(**{"lr": 0.1, "gamma": 2, "depth": 3} | bad)
