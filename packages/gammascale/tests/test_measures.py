"""Sharpness, alignment and movement against dense algebra, and the traces that hold them."""

import copy
import math
import statistics
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call, hessian, jacrev

from offprints.gammascale import (
    GammaScaled,
    Recipe,
    alignment,
    scale_lr,
    sharpness,
    trace,
    weight_movement,
)
from offprints.gammascale._cli.load import mlp
from offprints.gammascale._math.metrics import crossing
from offprints.shared.errors import InputError


@pytest.fixture
def model(blobs, train_alone):
    module = nn.Sequential(nn.Linear(8, 3, bias=False), nn.Tanh(), nn.Linear(3, 4, bias=False))
    return train_alone(module.double(), blobs, 2, 0.5, Recipe(steps=20, init="paper"))[0]


def unit_network(model, inputs):
    """The output as a function of the paper's unit-variance weights, and those weights."""

    def output(unit):
        weights = {"0.weight": unit[:24].view(3, 8) / 8**0.5, "2.weight": unit[24:].view(4, 3) / 3}
        return functional_call(model.module, weights, inputs)

    first, last = (weight.detach().flatten() for weight in model.parameters())
    return output, torch.cat([first * 8**0.5, last * 3])


def cka(features, targets):
    h, y = features - features.mean(0), targets - targets.mean(0)
    return ((h.T @ y).norm() ** 2 / (h.T @ h).norm() / (y.T @ y).norm()).item()


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_sharpness_is_the_width_times_the_dense_hessians_top_eigenvalue(model, blobs, loss, device):
    (inputs, classes), one_hot = blobs, torch.eye(4)[blobs[1]]
    output, unit = unit_network(model, inputs)
    start = functional_call(model.module, dict(model.twin.named_buffers()), inputs)

    def value(unit):
        centred = (output(unit) - start) / 2
        if loss == "mse":
            return (centred - one_hot).square().sum(1).mean() / 2
        return nn.functional.cross_entropy(centred, classes)

    expected = 3 * torch.linalg.eigvalsh(hessian(value)(unit))[-1].item()
    assert sharpness(model.to(device), *blobs, loss=loss) == pytest.approx(expected, rel=1e-7)


class Power(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.w = nn.Parameter(torch.ones(count, dtype=torch.float64))

    def forward(self, x):
        return x * (self.w.prod() if len(self.w) > 1 else self.w**3)


def test_the_toys_sharpness_at_its_minimum_and_on_its_plateau():
    one = torch.ones(1, 1, dtype=torch.float64)
    shared, separate = (GammaScaled(Power(count), gamma=1000) for count in (1, 3))
    # At the start the eigenvalues are 1/γ, twice, and about -2/γ, which power iteration would find.
    assert sharpness(separate, one, one, single_rate=True) == pytest.approx(1e-3)
    for model, factor in ((shared, 1), (separate, 3)):
        model.module.w.data *= 1001 ** (1 / 3)
        assert 2 / sharpness(model, one, one, single_rate=True) == pytest.approx(22.192627 * factor)


def test_alignment_is_cka(model, blobs):
    inputs, classes = (tensor[:30] for tensor in blobs)
    one_hot = torch.eye(4, dtype=torch.float64)[classes]
    expected = cka(model.module[:2](inputs), one_hot)
    assert alignment(model, inputs, classes) == pytest.approx(expected)
    assert alignment(model, inputs, one_hot) == pytest.approx(expected)
    output, unit = unit_network(model, inputs)
    expected = cka(jacrev(output)(unit).flatten(1), one_hot)
    assert alignment(model, inputs, classes, kernel="tangent") == pytest.approx(expected)


def test_movement_is_relative_and_skips_what_started_at_zero():
    model = GammaScaled(nn.Linear(3, 2), gamma=7, init="paper")
    model.module.weight.data *= 1.25
    assert weight_movement(model) == pytest.approx({"weight": 0.25})


def test_measures_leave_the_model_as_it_was():
    encoder = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    module = nn.Sequential(nn.BatchNorm1d(2), encoder, nn.Flatten(), nn.Linear(8, 2))
    model, batch = GammaScaled(module, gamma=1), (torch.randn(6, 2, 4), torch.arange(6) % 2)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for measure in (sharpness, alignment, partial(alignment, kernel="tangent")):
        with torch.no_grad():
            assert measure(model, *batch) > 0
        with pytest.raises(RuntimeError):
            measure(model, batch[0][:, :1], batch[1])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(part.training and not part._forward_pre_hooks for part in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(InputError, match="GammaScaled"):
        sharpness(module, *batch)


def test_a_trace_holds_the_measures_of_separate_runs(blobs, train_alone):
    module = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 4)).double()
    recipe, points = Recipe(steps=20, init="paper"), [(1, 1e200), (10, 2), (0.1, 0.002)]
    lost, *runs = trace(module, blobs, points, recipe=recipe, seed=1, marks=4)
    assert (lost.diverged, lost.plateau, lost.sharpness) == (True, None, None)
    for run in runs:
        model, loss, held_out = train_alone(module, blobs, run.gamma, run.lr, recipe, 1)
        moved = statistics.fmean(weight_movement(model).values())
        expected = loss, alignment(model, *held_out), moved, sharpness(model, *held_out)
        found = run.loss[-1], run.alignment[-1], run.movement[-1], run.sharpness
        assert (run.steps, run.diverged) == ((1, 3, 7, 20), False)
        assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("optimizer", "gammas", "lr", "steps"),
    [
        ("sgd", (1e-5, 1e-3), 0.1, 200),
        ("sgd", (1e4, 1e5), 0.4, 1500),
        ("sign", (1e-5, 1e-3), 0.02, 200),
    ],
)
def test_curves_collapse_in_rescaled_time(optimizer, gammas, lr, steps, blobs):
    rule = partial(scale_lr, depth=3, optimizer=optimizer)
    points = [(gamma, rule(lr / slower, gamma=gamma)) for slower, gamma in enumerate(gammas, 1)]
    recipe = Recipe(steps=steps, init="paper", optimizer=optimizer)
    first, second = trace(mlp(8, 4, depth=3, width=16), blobs, points, recipe=recipe, marks=80)
    assert second.plateau > 1.7 * first.plateau
    assert second.plateau * second.clock == pytest.approx(first.plateau * first.clock, rel=0.2)
    assert first.time[-1] == steps * first.clock


def test_a_crossing_is_interpolated():
    assert crossing([10, 20, 40], [0.5, 0.5, 0.1], 0.4) == pytest.approx(25)
    assert crossing([10, 20], [0.3, 0.2], 0.4) == 10
    assert crossing([10, 20], [0.5, math.inf], 0.4) is None
