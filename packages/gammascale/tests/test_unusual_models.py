"""Models and calls on which a plausible shortcut gives a wrong number and no error."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from offprints.gammascale import GammaScaled, Recipe, sweep
from offprints.gammascale._method.regimes import Cell, rates_to_scan
from offprints.shared.errors import InputError

ONE_CELL = {"gammas": [1], "learning_rates": [0.01], "seeds": [0], "resolution": None}


class Network(nn.Module):
    def __init__(self, between=torch.relu, after=lambda output: output):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 1)
        self.between, self.after = between, after

    def forward(self, inputs):
        return self.after(self.head(self.between(self.body(inputs))))


@pytest.fixture
def numbers(blobs):
    return blobs[0].float(), blobs[0][:, 0].float()


def loss_of(model, data, recipe, **options):
    return sweep(model, data, recipe=recipe, **ONE_CELL | options).cells[0].loss


def test_the_cache_tells_equal_products_of_steps_and_batch_apart(tmp_path):
    def draw(size, generator):
        inputs = torch.randn(size, 8, generator=generator)
        return inputs, inputs[:, 0]

    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    for steps, size in ((40, 16), (20, 32), (10, 64)):
        recipe = Recipe(steps=steps, batch_size=size)
        assert loss_of(model, draw, recipe, cache=tmp_path) == loss_of(model, draw, recipe)


def test_the_cache_sees_new_code_behind_a_readout_of_zeros(numbers, tmp_path):
    model, recipe = Network(), Recipe(steps=20)
    nn.init.zeros_(model.head.weight)
    first = loss_of(model, numbers, recipe, cache=tmp_path)
    model.between = torch.tanh
    assert first != loss_of(model, numbers, recipe, cache=tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient_when_the_input_needs_one(reentrant):
    class Block(Network):
        saves = False

        def forward(self, inputs):
            if self.saves:
                return checkpoint(super().forward, inputs, use_reentrant=reentrant)
            return super().forward(inputs)

    plain, inputs, found = GammaScaled(Block(), gamma=2), torch.randn(5, 8), []
    plain.module.body.weight.data += 0.1
    saving = copy.deepcopy(plain)
    saving.module.saves = True
    for model in (plain, saving):
        model(leaf := inputs.clone().requires_grad_()).sum().backward()
        found.append([leaf.grad, model.module.body.weight.grad])
    torch.testing.assert_close(*found)
    assert all(gradient.norm() > 0.01 for gradient in found[0])


def test_a_window_below_a_quiet_collapse_is_found_from_the_two_ends():
    def build():
        layers = nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
        return nn.Sequential(*layers)

    inputs = torch.randn(5000, 8)
    data = inputs, (inputs[:, 0] * inputs[:, 1] > 0).long()
    options = {"recipe": Recipe(optimizer="adam", steps=500), "gammas": [1e4], "seeds": [0]}
    ends, grid = (
        sweep(build, data, **options, **rates).windows[0]
        for rates in ({"learning_rates": [1e-14, 1e12]}, {})
    )
    assert ends.best is not None
    assert grid.lr_min < ends.best.lr < grid.lr_max


def test_only_wide_gaps_near_the_first_failure_are_scanned():
    regimes = dict.fromkeys((1e-20, 1e-10, 1, 100, 200), "untrained") | {300: "diverged"}
    column = [Cell(0, 1, lr, regime, 1, None, 1) for lr, regime in regimes.items()]
    assert rates_to_scan(column, 0.05) == pytest.approx([1e-5, 10])


def test_a_readout_that_does_not_run_last_must_be_named(numbers):
    model = Network()
    model.body = model._modules.pop("body")
    wrapped = GammaScaled(model, gamma=1)
    wrapped(numbers[0])  # With one rate for all weights, it does not matter.
    wrapped.param_groups(0.1)
    with pytest.raises(InputError, match="'head' runs last"):
        wrapped(numbers[0])
    with pytest.raises(InputError, match="'head' runs last"):
        loss_of(model, numbers, Recipe(steps=2))
    assert loss_of(model, numbers, Recipe(steps=2, readout="head")) > 0


def test_a_linear_layer_is_one_whatever_its_name():
    def rates(kind):
        model = GammaScaled(nn.Sequential(kind(8, 16), kind(16, 1)), gamma=1)
        return [group["lr"] for group in model.param_groups(1)]

    assert rates(type("NormedLinear", (nn.Linear,), {})) == rates(nn.Linear)


def test_a_frozen_batch_norm_stays_frozen_in_a_sweep(numbers):
    first, last, recipe = nn.Linear(8, 16), nn.Linear(16, 1), Recipe(steps=20, single_rate=True)
    frozen = nn.BatchNorm1d(16, eps=1e-12, affine=False).eval()  # Which makes it the identity.
    found = loss_of(nn.Sequential(first, frozen, last), numbers, recipe)
    assert found == pytest.approx(loss_of(nn.Sequential(first, last), numbers, recipe), rel=1e-5)


def test_what_cannot_be_right_is_refused(numbers):
    with pytest.raises(InputError, match="weights' type"):
        loss_of(Network(after=torch.Tensor.float), numbers, Recipe(steps=2), gammas=[1e-9])
    model = Network()
    model.computed = model.head.weight * 2
    with pytest.raises(InputError, match="cannot be copied"):
        loss_of(model, numbers, Recipe(steps=2))
    cache = type("Cache", (), {"get_seq_length": lambda _: 0})()
    with pytest.raises(InputError, match="key-value cache"):
        GammaScaled(Network(), gamma=1)(numbers[0], past_key_values=cache)
