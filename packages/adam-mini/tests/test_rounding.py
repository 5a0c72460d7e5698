"""16-bit weights and int8 momentum: right on average, and the same on every back end."""

import copy
import math

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from offprints.adam_mini import AdamMini, plan
from offprints.adam_mini._math import rounding
from offprints.adam_mini._method import cpu

HALVES = [torch.bfloat16, torch.float16]


def layer_of(value, dtype, device, shape=(64, 64)):
    layer = nn.Linear(*reversed(shape), bias=False, device=device, dtype=dtype)
    nn.init.constant_(layer.weight, value)
    layer.weight.grad = torch.ones_like(layer.weight)
    return layer


def momentum_of(state):
    return state["exp_avg_int8"] * state["exp_avg_scale"][:, None]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [0.1, -3.3, 1.0, 1000.7, 7e-5, -2e-7, 1e-8, 0.0])
def test_over_all_noise_a_number_becomes_its_two_neighbours_in_proportion(dtype, value):
    exact = torch.full((2**16,), value)
    rounded = rounding.round_float(exact, dtype, torch.arange(2**16, dtype=torch.int32))
    low, high = rounded.aminmax()
    assert low <= value <= high <= torch.nextafter(low, torch.tensor(math.inf, dtype=dtype))
    spacing = high.item() - low.item()
    assert rounded.double().mean().item() == pytest.approx(exact[0].item(), abs=spacing * 2**-13)


def test_the_noise_is_uniform_and_uncorrelated():
    size = 2**18
    first, second = (
        rounding.noise_like(torch.empty(size), rounding.noise_offset(step)) for step in (1, 2)
    )
    shifted = [first[0].roll(lag) for lag in (1, 2, 3, 64, 576, 2048, 4096)]
    streams = torch.stack([*first, *second, *shifted]).double()
    assert (streams.corrcoef() - torch.eye(len(streams))).abs().max() < 5 / size**0.5
    for stream in first:
        assert (torch.bincount(stream >> 10) - size / 64).abs().max() < 5 * (size / 64) ** 0.5


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("start", "lr"), [(0.125, 2e-5), (1e-5, 1e-8)])
@pytest.mark.parametrize("stochastic", [True, False])
def test_updates_below_the_spacing_add_up(dtype, start, lr, stochastic, backend, device):
    layer = layer_of(start, dtype, device)
    start = layer.weight[0, 0].item()
    optimizer = AdamMini(layer, lr, backend=backend, stochastic_rounding=stochastic)
    for _ in range(16):
        optimizer.step()
    moved = start - layer.weight.double().mean().item()
    assert moved == (pytest.approx(16 * lr, rel=0.07) if stochastic else 0)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("dtype", HALVES)
def test_a_step_of_zero_keeps_every_number(dtype, backend, device):
    layer = layer_of(0, dtype, device, (256, 256))
    numbers = torch.arange(-(2**15), 2**15, device=device).short().view(256, 256).view(dtype)
    if backend == "triton" and device == "cpu":  # The interpreter flushes these in bfloat16.
        numbers = numbers.masked_fill(numbers.abs() < 2**-126, 0)
    layer.weight.data.copy_(numbers)
    AdamMini(layer, 0, backend=backend).step()
    torch.testing.assert_close(layer.weight.data, numbers, atol=0, rtol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_does_not_hide_a_nan(dtype, backend, device):
    layer = layer_of(1, dtype, device)
    layer.weight.grad[1, 7] = math.nan
    AdamMini(layer, momentum="int8", backend=backend).step()
    assert layer.weight.isnan().sum(1).tolist() == [0, 64] + [0] * 62


def test_a_bfloat16_momentum_does_not_stall(device):
    layer = layer_of(0, torch.bfloat16, device)
    optimizer = AdamMini(layer, betas=(0.999, 0.999))
    for _ in range(700):
        optimizer.step()
    found = optimizer.state[layer.weight]["exp_avg"].double().mean().item()
    assert found == pytest.approx(1 - 0.999**700, rel=0.005)


def test_int8_follows_the_full_momentum_in_rows_of_any_size(backend, device):
    torch.manual_seed(0)
    layer = layer_of(0, torch.float32, device, (4, 576))
    optimizer = AdamMini(layer, momentum="int8", backend=backend)
    expected, sizes = 0, torch.tensor([[1e-12], [1e-3], [1], [1e6]], device=device)
    for _ in range(20):
        layer.weight.grad = torch.randn_like(layer.weight) * sizes
        expected = 0.9 * expected + 0.1 * layer.weight.grad
        optimizer.step()
    state = optimizer.state[layer.weight]
    assert ((momentum_of(state) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.035
    assert state["exp_avg_int8"].abs().amax(1).tolist() == [127] * 4
    assert sum(t.nbytes for t in state.values() if torch.is_tensor(t)) == 4 * (576 + 8)


def test_int8_keeps_small_entries_beside_a_large_one_on_average(backend, device):
    layer = layer_of(0, torch.float32, device)
    layer.weight.grad[:, 0] = 1000
    optimizer = AdamMini(layer, momentum="int8", backend=backend)
    for _ in range(10):
        optimizer.step()
    found = momentum_of(optimizer.state[layer.weight])[:, 1:].mean().item()
    assert found == pytest.approx(1 - 0.9**10, rel=0.15)


def test_int8_comes_to_rest_in_a_row_without_gradients(backend, device):
    layer = layer_of(0, torch.float32, device, (2, 16))
    layer.weight.grad[1] = 0
    optimizer = AdamMini(layer, betas=(1e-3, 0.9), momentum="int8", backend=backend)
    for _ in range(20):
        optimizer.step()
        layer.weight.grad.zero_()
    assert layer.weight.isfinite().all() and not layer.weight[1].any()
    assert not optimizer.state[layer.weight]["exp_avg_int8"].any()


def zoo():
    """Several tensors of one shape, heads, columns, long and short rows, and vectors."""
    torch.manual_seed(0)
    alike = [nn.Linear(48, 5) for _ in range(3)]
    heads = nn.ModuleDict({f"{role}_proj": nn.Linear(24, 12) for role in "qkv"})
    heads.head_dim = 4
    others = [nn.MultiheadAttention(48, 3), Conv1D(70, 37), nn.Linear(4500, 2), nn.Linear(8, 9)]
    return nn.ModuleList([*alike, heads, *others])


@pytest.mark.parametrize("momentum", ["full", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_a_kernel_rounds_as_torch_does(dtype, momentum, kernel, device):
    found = zoo().to(device, dtype)
    expected = copy.deepcopy(found)
    settings = {"lr": 0.003, "weight_decay": 0.1, "momentum": momentum}
    ours, plain = (
        AdamMini(found, **settings, backend=kernel),
        AdamMini(expected, **settings, fused=False),
    )
    for _ in range(2):
        for p, q in zip(found.parameters(), expected.parameters(), strict=True):
            p.grad = q.grad = torch.randn_like(p)
        ours.step(), plain.step()
    for p, q in zip(found.parameters(), expected.parameters(), strict=True):
        pairs = [
            (ours.state[p][key], value) for key, value in plain.state[q].items() if key != "step"
        ]
        for first, second in [(p, q), *pairs]:
            # A difference in float32's last bit tips a rounding now and then.
            differs = ~torch.isclose(first.float(), second.float(), atol=1e-7, rtol=1e-5)
            assert differs.sum() <= 1 + differs.numel() // 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_number_of_threads_changes_no_bit(dtype, monkeypatch):
    def weights(threads, chunk):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        monkeypatch.setattr(cpu, "_CHUNK", chunk)
        optimizer = AdamMini(model := zoo().to(dtype), momentum="int8", backend="numba")
        for _ in range(5):
            for p in model.parameters():
                p.grad = torch.randn_like(p)
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(weights(3, 1), weights(1, 2**20), atol=0, rtol=0)


def test_gradients_that_are_views_of_a_bucket_are_read_rightly(kernel, device):
    """As under DDP's gradient_as_bucket_view, where they are not aligned."""
    layers = [layer_of(1, torch.float32, device, (4, 48)) for _ in range(2)]
    for layer, backend in zip(layers, (kernel, "torch"), strict=True):
        layer.weight.grad = torch.arange(1.0 + 4 * 48, device=device)[1:].view(4, 48)
        AdamMini(layer, 0.1, backend=backend).step()
    torch.testing.assert_close(*(layer.weight for layer in layers))


def test_rounding_neither_uses_nor_changes_the_global_generator(device):
    def weights(seed):
        layers = nn.Sequential(*(layer_of(1, torch.bfloat16, device) for _ in range(2)))
        torch.manual_seed(seed)
        before = torch.get_rng_state()
        AdamMini(layers, momentum="int8", plan=plan(layers)).step()
        assert torch.equal(torch.get_rng_state(), before)
        return [layer.weight for layer in layers]

    first, second = weights(1), weights(2)
    assert torch.equal(first[0], second[0]) and not torch.equal(*first)
