"""The rates of ordinary layers, against the paper's network written out."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from offprints.gammascale import GammaScaled, Recipe, scale_lr
from offprints.gammascale._cli.load import mlp
from offprints.shared.errors import InputError


def rates_of(model, optimizer="sgd"):
    groups = model.param_groups(1, optimizer=optimizer)
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    return {name: rates[weight] for name, weight in model.module.named_parameters()}


@pytest.mark.parametrize(("fan_in", "area"), [("kernel", 9), ("channels", 1)])
def test_stock_layers_follow_the_papers_unit_variance_network(fan_in, area):
    width, gamma, lr = 12, 3.0, 0.2
    layers = nn.Conv2d(2, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(20, width), nn.ReLU()
    module = nn.Sequential(*layers, nn.Linear(width, 3)).double()
    model = GammaScaled(module, gamma=gamma, init="paper", fan_in=fan_in)
    divisors = [
        divisor for divisor in (math.sqrt(2 * area), math.sqrt(20), width) for _ in range(2)
    ]
    start = [weight.detach() * by for weight, by in zip(module.parameters(), divisors, strict=True)]
    unit = [weight.clone().requires_grad_() for weight in start]
    assert [weight.std().item() for weight in start] == pytest.approx([1, 0] * 3, abs=0.25)

    def paper(w, x):
        x = (functional.conv2d(x, w[0], w[1]) / divisors[0]).relu().flatten(1)
        x = (functional.linear(x, w[2], w[3]) / divisors[2]).relu()
        return functional.linear(x, w[4], w[5]) / width

    optimizers = torch.optim.SGD(model.param_groups(lr)), torch.optim.SGD(unit, width * lr)
    for inputs in torch.randn(10, 6, 2, 4, 4, dtype=torch.float64):
        outputs = model(inputs), (paper(unit, inputs) - paper(start, inputs)) / gamma
        torch.testing.assert_close(*outputs, atol=1e-12, rtol=0)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            (output - 1).square().mean().backward()
            optimizer.step()
    assert outputs[0].abs().mean() > 0.01


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.3), ("sign", 0.01), ("adam", 0.01)])
def test_features_move_alike_at_any_width(optimizer, lr, blobs, train_alone):
    def movement(width, **options):
        module = mlp(8, 4, depth=3, width=width).double()
        recipe = Recipe(steps=3, optimizer=optimizer, **options)
        model, _, (inputs, _) = train_alone(module, blobs, 1, lr, recipe)
        start = GammaScaled(module, gamma=1, init=recipe.init).module
        return (model.module[:-1](inputs) - start[:-1](inputs)).square().mean().sqrt().item()

    assert movement(1024, init="paper") / movement(64, init="paper") == pytest.approx(1, abs=0.35)
    assert not 0.5 < movement(1024, single_rate=True) / movement(64, single_rate=True) < 2


@pytest.mark.parametrize(("optimizer", "power"), [("sgd", 2), ("sign", 1)])
def test_kept_weights_are_the_papers_at_a_smaller_gamma(optimizer, power, blobs, train_alone):
    module = mlp(8, 4, depth=3, width=16).double()
    paper = Recipe(steps=20, optimizer=optimizer, init="paper")
    _, expected, _ = train_alone(module, blobs, 2 / 4, 0.1 / 4**power, paper)
    stock = GammaScaled(copy.deepcopy(module), gamma=1, init="paper").module
    stock[-1].weight.data *= 4
    _, found, _ = train_alone(stock, blobs, 2, 0.1, Recipe(steps=20, optimizer=optimizer))
    assert found == pytest.approx(expected, rel=1e-9)
    assert found < 0.499


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_width_rule_agrees_with_the_groups(optimizer):
    narrow, wide = (
        rates_of(GammaScaled(mlp(8, 4, depth=3, width=width), gamma=1, init="paper"), optimizer)
        for width in (8, 40)
    )
    rule = {"gamma": 1, "depth": 3, "optimizer": optimizer, "widen": 5}
    for layer, name in (("input", "1.weight"), ("hidden", "3.weight"), ("readout", "5.weight")):
        assert scale_lr(narrow[name], layer=layer, **rule) == pytest.approx(wide[name])


def test_each_kind_of_parameter_has_its_fan_in():
    parts = {
        "table": nn.Embedding(7, 8, padding_idx=0),
        "norm": nn.LayerNorm((2, 8)),
        "attention": nn.MultiheadAttention(8, 2),
        "head": nn.Linear(16, 3),
        "depthwise": nn.Conv2d(6, 6, 3, groups=6),
        "up": nn.ConvTranspose1d(5, 2, 2),
        "gpt": Conv1D(nf=3, nx=4),
        "lstm": nn.LSTM(2, 5),
    }
    model = GammaScaled(nn.ModuleDict(parts), gamma=1, init="paper", readout="head")
    fan_ins = {name: round(1 / rate) for name, rate in rates_of(model, "adam").items()}
    expected = {"table.weight": 1, "norm.weight": 1, "attention.in_proj_bias": 8, "up.weight": 10}
    expected |= {"depthwise.weight": 9, "gpt.weight": 4, "lstm.weight_hh_l0": 5, "head.bias": 16}
    assert fan_ins.items() >= expected.items()
    assert rates_of(model)["head.weight"] == pytest.approx(1 / 16)
    assert (parts["norm"].weight == 1).all()
    assert not parts["table"].weight[0].any()


def test_frozen_weights_are_neither_redrawn_nor_trained_and_the_global_seed_is_left_alone():
    module = mlp(8, 4, depth=2, width=6)
    frozen, state = module[1].requires_grad_(False).weight.clone(), torch.get_rng_state()
    groups = GammaScaled(module, gamma=1e4, init="paper").param_groups(1, optimizer="adam")
    assert torch.equal(module[1].weight, frozen)
    assert torch.equal(torch.get_rng_state(), state)
    assert [(len(group["params"]), group["eps"]) for group in groups] == [(2, 1e-12)]


def test_weights_without_one_right_rate_are_refused():
    tied = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    tied[1].weight = tied[0].weight
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    for module, inputs, words in (
        (tied, torch.arange(4), "tied"),
        (normed, torch.ones(4), "computes"),
    ):
        model = GammaScaled(module, gamma=1)
        assert not model(inputs).any()
        with pytest.raises(InputError, match=words):
            model.param_groups(1)
