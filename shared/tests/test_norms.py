"""Fused norms give a model's own logits and gradients, and any other norm is left alone."""

import pytest
import torch
from torch import nn

from offprints.shared.trainer import norms
from testkit.tiny import tiny_model


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(norms, "FUSED_DEVICES", ("cpu", "cuda"))


@pytest.mark.parametrize(("name", "count"), [("llama", 5), ("qwen", 9), ("gemma", 9), ("gpt2", 0)])
def test_logits_and_gradients_are_the_models_own(name, count, device, monkeypatch):
    model, ids = tiny_model(name).to(device), torch.arange(20, device=device)[None]
    for weight in model.parameters():
        if weight.ndim == 1:
            nn.init.uniform_(weight, 0.5, 1.5)

    def outputs():
        output = model(ids, labels=ids)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    expected, fused, calls, rms_norm = outputs(), norms.FusedNorms(model), [], norms.F.rms_norm
    monkeypatch.setattr(norms.F, "rms_norm", lambda *given: calls.append(1) or rms_norm(*given))
    with fused.in_use():
        torch.testing.assert_close(outputs(), expected, atol=1e-4, rtol=1e-4)
    outputs()
    assert len(calls) == count


class OddRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(8)), 1e-5, formula

    def forward(self, x):
        return self.weight * self.formula(x)


@pytest.mark.parametrize(
    ("formula", "is_fused"),
    [
        (lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt(), True),
        (lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5), False),
        (lambda x: nn.functional.layer_norm(x, (8,)), False),
    ],
    ids=["usual", "epsilon outside", "centred"],
)
def test_a_norm_is_fused_only_if_its_formula_is_the_same(formula, is_fused):
    norm = OddRMSNorm(formula)
    with norms.FusedNorms(norm).in_use():
        assert ("forward" in vars(norm)) == is_fused
