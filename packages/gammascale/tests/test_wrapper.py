"""Centring, the twin, checkpoints and precision."""

import copy
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call, jvp
from transformers import ViTConfig, ViTForImageClassification

from offprints.gammascale import GammaScaled, Recipe, weight_movement
from offprints.gammascale._adapters.precision import _uses_tf32
from offprints.gammascale._cli.load import mlp
from offprints.shared.errors import InputError

TINY_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
STOCK = {
    "mlp": lambda: nn.Sequential(mlp(3072, 8, depth=2, width=8), nn.Dropout(), nn.Linear(8, 4)),
    "resnet": lambda: torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=4
    ),
    "timm": lambda: timm.models.VisionTransformer(
        32, 16, num_classes=4, embed_dim=8, depth=2, num_heads=2, drop_path_rate=0.5, drop_rate=0.1
    ),
    "transformers": lambda: ViTForImageClassification(
        ViTConfig(**TINY_VIT, intermediate_size=8, hidden_dropout_prob=0.2, num_labels=4)
    ),
    "encoder": lambda: nn.Sequential(
        *(nn.Flatten(1, 2), nn.TransformerEncoderLayer(32, 2, 8, batch_first=True)),
        *(nn.Flatten(), nn.Linear(3072, 4)),
    ),
}


def small():
    return nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4))


def nudge(model, inputs, lr=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=0.1)
    optimizer.zero_grad()
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("init", ["keep", "paper"])
def test_stock_models_start_at_exactly_zero_and_learn(name, init, device):
    model = GammaScaled(STOCK[name]().to(device), gamma=2, init=init)
    inputs = torch.randn(4, 3, 32, 32, device=device)
    for training in (True, True, False):
        for gradients in (True, False):
            with torch.set_grad_enabled(gradients):
                assert not model.train(training)(inputs).any()
    optimizer = torch.optim.SGD(model.param_groups(1e-4))
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(
        [*model.parameters()]
    )
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()
    assert (model(inputs) - 1).square().mean() < 1


def test_it_is_the_change_over_gamma_with_shared_masks_and_separate_statistics(device):
    module, inputs = small().to(device), torch.randn(16, 8, device=device)
    start = copy.deepcopy(module)
    model = GammaScaled(module, gamma=5)
    assert model.module is module
    assert [id(weight) for weight in model.parameters()] == [
        id(weight) for weight in module.parameters()
    ]
    assert all(map(torch.equal, module.parameters(), start.parameters()))
    nudge(model, inputs)
    start(inputs)  # Its running statistics see the same batches.
    live = copy.deepcopy(module)
    for training in (True, False):
        outputs = []
        for network in (model, live, start):
            torch.manual_seed(1)
            outputs.append(network.train(training)(inputs))
        assert outputs[0].any()
        torch.testing.assert_close(outputs[0], (outputs[1] - outputs[2]) / 5)
    assert not any(buffer.requires_grad for buffer in model.requires_grad_().twin.buffers())


@pytest.mark.parametrize("shared", ["layer", "weight"])
def test_what_is_registered_twice_stays_live(shared):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    module = nn.Sequential(first, nn.Tanh(), first if shared == "layer" else second)
    start, weights, inputs = copy.deepcopy(module), [*module.parameters()], torch.randn(4, 8)
    nudge(model := GammaScaled(module, gamma=2), inputs)
    assert all(old is new for old, new in zip(weights, module.parameters(), strict=True))
    assert model(inputs).any()
    torch.testing.assert_close(model(inputs), (module(inputs) - start(inputs)) / 2)


def test_masks_are_fresh_in_each_pass():
    model, inputs = GammaScaled(small(), gamma=1), torch.randn(16, 8)
    nudge(model, inputs)
    assert not torch.equal(model(inputs), model(inputs))


def test_gradients_by_the_input_go_through_the_twin_too():
    model = GammaScaled(small().double().eval(), gamma=3)
    nudge(model, inputs := torch.randn(3, 8, dtype=torch.float64))
    assert torch.autograd.gradcheck(model, inputs.requires_grad_())


def test_a_module_that_changes_its_input_still_starts_at_zero():
    module = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(8, 2))
    assert not GammaScaled(module, gamma=1)(torch.randn(4, 8)).any()


def test_other_outputs_need_select():
    with pytest.raises(InputError, match="select"):
        GammaScaled(nn.LSTM(2, 3), gamma=1)(torch.ones(5, 2))
    model = GammaScaled(nn.LSTM(2, 3), gamma=1, select=lambda output: output[0])
    assert not model(torch.ones(5, 2)).any()
    nudge(model, torch.ones(5, 2))
    assert model(torch.ones(5, 2)).any()


def test_an_exception_leaves_the_live_weights_in_place():
    model = GammaScaled(small(), gamma=1)
    before = list(model.parameters())
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 3))
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_checkpoints_keep_the_twin(tmp_path):
    model, inputs = GammaScaled(small(), gamma=0.1), torch.randn(16, 8)
    nudge(model, inputs, 1e-3)
    save_file(model.state_dict(), tmp_path / "model")
    other = GammaScaled(small(), gamma=0.1)
    other.load_state_dict(load_file(tmp_path / "model"))
    assert torch.equal(other.eval()(inputs), model.eval()(inputs))
    assert torch.equal(copy.deepcopy(model)(inputs), model(inputs))
    other = GammaScaled(small(), gamma=1)
    with pytest.raises(InputError, match=r"gamma=0\.1"):
        other.load_state_dict(model.state_dict())
    assert not other(inputs).any()
    with pytest.raises(InputError, match="version 3"):
        other.load_state_dict(other.state_dict() | {"_extra_state": torch.tensor([3.0, 1.0])})


def test_a_version_1_checkpoint_loads():
    model = GammaScaled(nn.Linear(1, 1), gamma=4)
    model.load_state_dict(load_file(Path(__file__).with_name("checkpoint-v1.safetensors")))
    assert model(torch.tensor([2.0])).item() == ((3 * 2 + 1) - (1 * 2 + 0)) / 4


def test_a_lazy_run_is_the_linearised_network_and_moves_in_proportion(blobs, train_alone):
    module, recipe, moved = mlp(8, 4, depth=3, width=16).double(), Recipe(steps=30), []
    for gamma in (1e-5, 1e-7):
        model, loss, (inputs, _) = train_alone(module, blobs, gamma, gamma**2, recipe)
        start = {name: weight.detach() for name, weight in module.named_parameters()}
        change = {k: (weight - start[k]).detach() for k, weight in model.module.named_parameters()}
        _, linear = jvp(lambda w, x=inputs: functional_call(module, w, x), (start,), (change,))
        torch.testing.assert_close(model(inputs), linear / gamma, atol=1e-4, rtol=0)
        assert loss < 0.35
        moved.append(weight_movement(model)["1.weight"])
    assert moved[0] / moved[1] == pytest.approx(100, rel=1e-3)


def test_float32_is_promoted_where_it_would_fail(blobs, train_alone, caplog):
    module, recipe, data = (
        mlp(8, 4, depth=3, width=16),
        Recipe(steps=30),
        (blobs[0].float(), blobs[1]),
    )
    model, loss, (inputs, _) = train_alone(module, data, 1e-7, 1e-14, recipe)
    assert "float64" in caplog.text
    assert model(inputs).dtype == torch.float32
    assert loss == pytest.approx(train_alone(module, data, 0.01, 1e-4, recipe)[1], abs=2e-3)
    with pytest.raises(InputError, match=r"Convert the model to torch\.float64"):
        model.float()(inputs)


@pytest.mark.parametrize(
    ("dtype", "gamma", "needed"),
    [
        (torch.float32, 0.01, torch.float32),
        (torch.float32, 0.009, torch.float64),
        (torch.bfloat16, 1, torch.float32),
        (torch.float16, 1e5, torch.float32),
        (torch.bfloat16, 0.5, torch.float32),
        (torch.float16, 1e-3, torch.float64),
    ],
)
def test_each_precision_has_its_floor(dtype, gamma, needed):
    module = nn.Linear(2, 2).to(dtype)
    if needed != dtype:
        with pytest.raises(InputError, match=str(needed)):
            GammaScaled(module, gamma=gamma, precision="refuse")
        assert module.weight.dtype == dtype
    assert GammaScaled(module, gamma=gamma)(torch.ones(2, dtype=dtype)).dtype == dtype
    assert module.weight.dtype == needed


def test_autocast_is_refused_below_one():
    with torch.autocast("cpu"):
        assert not GammaScaled(small(), gamma=1)(torch.randn(4, 8)).any()
        with pytest.raises(InputError, match="autocast"):
            GammaScaled(small(), gamma=0.5)(torch.randn(4, 8))


def test_tf32_is_noticed_where_it_applies():
    # As torch comes, convolutions use it and matrix products do not.
    assert (_uses_tf32(nn.Conv1d(1, 1, 1)), _uses_tf32(nn.Linear(1, 1))) == (True, False)


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        *((small, {"gamma": bad}, "gamma") for bad in (0, -1, float("nan"), True, "1", 1e-11)),
        (small, {"init": "mup"}, "keep, paper"),
        (small, {"readout": "head"}, "last ones are '0', '3'"),
        (lambda: small, {}, "torch module"),
        (nn.ReLU, {}, "cannot learn"),
        (lambda: nn.LazyLinear(3), {}, "run it once"),
        (lambda: GammaScaled(small(), gamma=1), {}, "already"),
    ],
)
def test_bad_arguments_are_refused(module, options, words):
    with pytest.raises(InputError, match=words):
        GammaScaled(module(), **{"gamma": 1} | options)
