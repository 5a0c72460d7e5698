"""The update, on every back end, against closed forms, AdamW and a slow reference."""

import copy
import math
import multiprocessing
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile

from offprints.adam_mini import AdamMini, plan
from offprints.adam_mini._math import update
from offprints.adam_mini._method import cpu

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.3}


class Experts(nn.Module):
    def __init__(self, shape, is_transposed):
        super().__init__()
        self.weight, self.is_transposed = nn.Parameter(torch.empty(shape)), is_transposed


class GPTNeoXAttention(nn.Module):
    """Two heads of two, laid out as q q k k v v, twice."""

    head_size = 2

    def __init__(self):
        super().__init__()
        self.query_key_value = nn.Linear(5, 12, bias=False)


def holder(*shape):
    return nn.ParameterDict({"weight": nn.Parameter(torch.empty(shape))})


def numbered(*shape):
    return np.arange(math.prod(shape)).reshape(shape)


def cut(rule):
    return {"overrides": {"*": rule}}


# A module with one parameter, options for its plan, and each weight's block, written out.
CASES = {
    "rows": (holder(5, 37), cut("row"), numbered(5, 1)),
    "long rows": (holder(3, 4500), cut("row"), numbered(3, 1)),
    "heads": (holder(6, 7), cut(2), numbered(6, 1) // 2),
    "columns": (holder(9, 21), cut("column"), numbered(1, 21)),
    "entries": (holder(2, 3), cut("entry"), numbered(2, 3)),
    "matrix": (holder(4, 5), cut("tensor"), 0),
    "large matrix": (holder(3, 11000), cut("tensor"), 0),
    "vector": (holder(11), cut("tensor"), 0),
    "scalar": (holder(), cut("tensor"), 0),
    "segments": (holder(8, 3), cut([(2, 2), (2, 1)]), np.c_[[0, 0, 1, 2, 3, 3, 4, 5]]),
    "experts": (Experts((2, 3, 5), False), {}, numbered(2, 3, 1)),
    "transposed experts": (Experts((2, 3, 5), True), {}, numbered(2, 1, 5)),
    "convolution": (nn.Conv2d(2, 3, 2, bias=False), {}, numbered(3, 1, 1, 1)),
    "transposed convolution": (nn.ConvTranspose1d(2, 3, 2, bias=False), {}, numbered(1, 3, 1)),
    "scattered values": (
        GPTNeoXAttention(),
        {"single_value_block": True},
        np.c_[[0, 0, 1, 1, 4, 4, 2, 2, 3, 3, 4, 4]],
    ),
}


def slow_adam_mini(p, gradients, blocks, *, lr, betas, eps, weight_decay):
    """The paper's algorithm, one block at a time, in float64."""
    p, blocks = np.array(p, np.float64), np.broadcast_to(blocks, p.shape)
    m, v = np.zeros_like(p), np.zeros(blocks.max() + 1)
    for t, g in enumerate(gradients, 1):
        for b in range(len(v)):
            at = blocks == b
            m[at] = betas[0] * m[at] + (1 - betas[0]) * g[at]
            v[b] = betas[1] * v[b] + (1 - betas[1]) * np.mean(g[at] ** 2)
            direction = m[at] / (1 - betas[0] ** t) / (math.sqrt(v[b] / (1 - betas[1] ** t)) + eps)
            p[at] = (1 - lr * weight_decay) * p[at] - lr * direction
    return p, m, v


def as_array(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_matches_reference(module, options, blocks, *, tolerance=2e-6, steps=3, **more):
    (p,) = module.parameters()
    generator = torch.Generator().manual_seed(0)
    start, *gradients = (torch.randn(p.shape, generator=generator).to(p) for _ in range(steps + 1))
    p.data.copy_(start)
    optimizer = AdamMini(module, **SETTINGS, plan=plan(module, **options), **more)
    for gradient in gradients:
        p.grad = torch.empty_like(p).copy_(gradient)
        optimizer.step()
        assert torch.equal(p.grad, gradient)

    expected = slow_adam_mini(as_array(start), map(as_array, gradients), blocks, **SETTINGS)
    state = optimizer.state[p]
    np.testing.assert_allclose(as_array(p), expected[0], atol=tolerance, rtol=tolerance)
    np.testing.assert_allclose(as_array(state["exp_avg"]), expected[1], atol=tolerance)
    np.testing.assert_allclose(
        as_array(state["exp_avg_sq"]), expected[2], rtol=min(tolerance, 1e-5)
    )
    return state


def row_optimizer(*shape, device="cpu", dtype=None, **options):
    layer = nn.Linear(*reversed(shape), bias=False, device=device, dtype=dtype)
    nn.init.ones_(layer.weight)
    return layer.weight, AdamMini(layer, **options)


@pytest.mark.parametrize("case", CASES)
def test_matches_the_slow_reference(case, backend, device):
    module, options, blocks = copy.deepcopy(CASES[case])
    assert_matches_reference(module.to(device), options, blocks, backend=backend)


@pytest.mark.parametrize("case", ["rows", "columns", "segments"])
def test_float64_is_exact(case, backend, device):
    module, options, blocks = copy.deepcopy(CASES[case])
    module.to(device, torch.float64)
    assert_matches_reference(module, options, blocks, tolerance=1e-13, backend=backend)


@pytest.mark.parametrize("case", ["rows", "heads", "columns", "entries", "transposed experts"])
@pytest.mark.parametrize(
    ("dtype", "momentum", "tolerance"),
    [
        (torch.bfloat16, None, 2e-2),
        (torch.float16, None, 2e-3),
        (torch.bfloat16, torch.float32, 2e-2),
        (torch.float32, torch.bfloat16, 1e-2),
    ],
)
def test_low_precision_keeps_v_in_float32(
    case, dtype, momentum, tolerance, backend, device, monkeypatch
):
    monkeypatch.setattr(update, "_CPU_PIECE", 4)
    module, options, blocks = copy.deepcopy(CASES[case])
    more = {"momentum_dtype": momentum, "backend": backend, "tolerance": tolerance}
    state = assert_matches_reference(module.to(device, dtype), options, blocks, **more)
    assert (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (momentum or dtype, torch.float32)


def test_channels_last_falls_back(backend, device):
    module, options, blocks = copy.deepcopy(CASES["convolution"])
    module.to(device, memory_format=torch.channels_last)
    assert not module.weight.is_contiguous()
    assert_matches_reference(module, options, blocks, backend=backend)


@settings(max_examples=40)
@given(
    pattern=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=3),
    repeats=st.integers(1, 3),
    width=st.integers(1, 70),
    share=st.integers(1, 200),
)
def test_the_kernel_takes_any_segments_in_any_shares(pattern, repeats, width, share):
    spans = [span for count, span in pattern * repeats for _ in range(count)]
    blocks = np.repeat(np.arange(len(spans)), spans)[:, None]
    rule = [(count * span, span) for count, span in pattern]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_CHUNK", share)
        patch.setattr(torch, "get_num_threads", lambda: 3)
        assert_matches_reference(holder(len(blocks), width), cut(rule), blocks, backend="numba")


def test_a_worked_example(backend, device):
    p, optimizer = row_optimizer(2, 2, device=device, lr=0.1, weight_decay=0.1, backend=backend)
    steps = [
        ([[3, 4], [0, 1]], [[0.90514719, 0.87686292], [0.99, 0.84857865]], [0.0125, 0.0005]),
        (
            [[1, -1], [2, 0]],
            [[0.82112549, 0.81541251], [0.88596390, 0.79773161]],
            [0.0134875, 0.0024995],
        ),
    ]
    for gradient, weights, v in steps:
        p.grad = p.new_tensor(gradient)
        optimizer.step()
        np.testing.assert_allclose(as_array(p), weights, rtol=1e-6)
        np.testing.assert_allclose(as_array(optimizer.state[p]["exp_avg_sq"]), v, rtol=1e-6)


@pytest.mark.parametrize("rule", ["entry", "row"])
def test_is_adamw_when_a_block_has_one_size_of_gradient(rule, backend, device):
    torch.manual_seed(0)
    ours = nn.Linear(3, 4, device=device)
    theirs = copy.deepcopy(ours)
    optimizers = (
        AdamMini(ours.parameters(), **SETTINGS, plan=plan(ours, **cut(rule)), backend=backend),
        torch.optim.AdamW(theirs.parameters(), **SETTINGS),
    )
    for _ in range(5):
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            p.grad = q.grad = torch.randn_like(p)
            if rule == "row" and p.ndim == 2:
                p.grad = q.grad = p.grad.sign() * p.grad[:, :1]
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_a_first_step_has_the_size_of_the_rate_in_each_block(backend, device):
    p, optimizer = row_optimizer(3, 50, device=device, lr=0.1, eps=0, backend=backend)
    p.grad = torch.randn_like(p) * p.new_tensor([[1e-6], [1], [1e6]])
    optimizer.step()
    np.testing.assert_allclose(as_array((p - 1).square().mean(1).sqrt()), 0.1, rtol=1e-5)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_long_sum_stays_accurate(backend):
    module = holder(3000, 1000)
    module.weight.grad = torch.full_like(module.weight, 0.1)
    optimizer = AdamMini(module, betas=(0, 0), plan=plan(module, **cut("tensor")), backend=backend)
    optimizer.step()
    assert optimizer.state[module.weight]["exp_avg_sq"].item() == pytest.approx(0.01, rel=1e-5)


def test_v_does_not_stall_in_bfloat16(device):
    p, optimizer = row_optimizer(1, 2, device=device, dtype=torch.bfloat16)
    p.grad = torch.ones_like(p)
    for _ in range(1000):
        optimizer.step()
    assert optimizer.state[p]["exp_avg_sq"].item() == pytest.approx(1 - 0.999**1000, rel=1e-4)


def test_small_and_zero_gradients_are_safe_in_float16(backend, device):
    p, optimizer = row_optimizer(2, 4, device=device, dtype=torch.float16, lr=0.1, backend=backend)
    p.grad = torch.ones_like(p) * p.new_tensor([[1e-4], [0]])
    optimizer.step()
    np.testing.assert_allclose(as_array(p[:, 0]), [0.9, 1], atol=2e-3)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_spreads_to_its_block_and_no_further(backend, device):
    p, optimizer = row_optimizer(3, 40, device=device, backend=backend)
    p.grad = torch.ones_like(p)
    p.grad[1, 7] = math.nan
    optimizer.step()
    assert p.isnan().sum(1).tolist() == [0, 40, 0]


@pytest.mark.parametrize("kind", ["no memory", "negative bit"])
def test_a_gradient_that_is_not_its_memory_is_read_rightly(kind, backend, device):
    p, optimizer = row_optimizer(1, 1, device=device, lr=0.5, backend=backend)
    if kind == "no memory":
        p.sgn().sum().backward()
    else:
        (torch.complex(torch.ones_like(p), p).conj() * (1 + 2j)).real.sum().backward()
    optimizer.step()
    assert p.item() == pytest.approx(1 if kind == "no memory" else 0.5)


def test_autograd_notices_a_step(backend, device):
    p, optimizer = row_optimizer(2, 2, device=device, backend=backend)
    loss, p.grad = p.square().sum(), torch.ones_like(p)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["auto", "numba", "triton"])
def test_a_kernel_does_the_work_when_it_is_chosen(name, monkeypatch):
    device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(update, "apply", None)
    for case in ("rows", "columns", "scattered values"):
        module, options, blocks = copy.deepcopy(CASES[case])
        assert_matches_reference(module.to(device), options, blocks, backend=name)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork.")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_threads_step_after_a_fork(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(cpu, "_CHUNK", 1)
    p, optimizer = row_optimizer(4, 4, backend="numba")
    p.grad = torch.ones_like(p)
    optimizer.step()
    (child := multiprocessing.get_context("fork").Process(target=optimizer.step)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_auto_does_without_numba():
    script = """if True:
        import sys, torch
        sys.modules["numba"] = None
        from offprints.adam_mini import AdamMini
        layer = torch.nn.Linear(2, 2)
        before, optimizer = layer.weight.clone(), AdamMini(layer, lr=0.5)
        layer(torch.ones(2)).sum().backward()
        optimizer.step()
        torch.testing.assert_close(layer.weight, before - 0.5)
        assert "transformers" not in sys.modules
    """
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["row", "column", "tensor", 64])
def test_a_step_makes_no_full_size_temporary(backend, dtype, rule):
    module = Experts((1, 2048, 2048), False).to(dtype)
    module.weight.grad = torch.ones_like(module.weight)
    optimizer = AdamMini(module, **SETTINGS, plan=plan(module, **cut(rule)), backend=backend)
    optimizer.step()
    tracemalloc.start()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        optimizer.step()
    python_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    largest = max(event.self_cpu_memory_usage for event in trace.events())
    assert max(largest, python_peak) < module.weight.nbytes / 4
