"""hidden="muon", against torch's Muon."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

from offprints.adam_mini import AdamMini, plan
from offprints.adam_mini._math.muon import orthogonalize
from offprints.adam_mini._method import steps
from offprints.shared.errors import InputError
from testkit.tiny import tiny_model

SETTINGS = {"lr": 0.02, "weight_decay": 2.0}


def hidden_names(model, **options):
    return [name for name, entry in plan(model, **options).items() if entry.hidden]


@pytest.mark.parametrize("shape", [(3, 5, 20), (2, 2, 20, 5)])
def test_orthogonalising_applies_the_polynomial_to_the_singular_values(shape):
    matrices = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrices), left * values[..., None, :] @ right)


@pytest.mark.parametrize("momentum", ["full", "int8"])
def test_is_torchs_muon_on_hidden_matrices_and_adam_mini_elsewhere(
    momentum, backend, device, monkeypatch
):
    monkeypatch.setattr(steps, "_MOST_MUON_WEIGHTS", 2 * 16 * 48)
    torch.manual_seed(0)
    shapes = [(16, 48), (16, 48), (16, 48), (48, 16), (48, 3)]
    start = nn.Sequential(*(nn.Linear(*shape) for shape in shapes)).to(device)
    found, by_muon, by_adam = (copy.deepcopy(start) for _ in range(3))
    options = {"momentum": momentum, "backend": backend}
    optimizers = [
        AdamMini(found, **SETTINGS, hidden="muon", **options),
        AdamMini(by_adam, **SETTINGS, **options),
        torch.optim.Muon(
            [layer.weight for layer in by_muon],
            **SETTINGS,
            momentum=0.9,
            adjust_lr_fn="match_rms_adamw",
        ),
    ]
    for _ in range(3):
        for p, q, r in zip(*(m.parameters() for m in (found, by_muon, by_adam)), strict=True):
            p.grad = q.grad = r.grad = torch.randn_like(p)
        for optimizer in optimizers:
            optimizer.step()

    for before, ours, theirs in zip(start[:-1], found[:-1], by_muon[:-1], strict=True):
        # Both iterate in bfloat16.
        assert (ours.weight - theirs.weight).norm() < 0.025 * (theirs.weight - before.weight).norm()
        assert "exp_avg_sq" not in optimizers[0].state[ours.weight]
    assert torch.equal(found[-1].weight, by_adam[-1].weight)
    assert torch.equal(found[0].bias, by_adam[0].bias)


def test_small_updates_add_up_in_bfloat16(backend, device):
    torch.manual_seed(0)
    gradient, moves = torch.randn(64, 64, device=device), []
    for dtype in (torch.float32, torch.bfloat16):
        layers = nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(64, 64, bias=False)])})
        weight = nn.init.constant_(layers.to(device, dtype).layers[0].weight, 1.5)
        weight.grad = gradient.to(dtype)
        optimizer = AdamMini(layers, 2e-3, hidden="muon", backend=backend)
        for _ in range(10):
            optimizer.step()
        moves.append(((weight.float() - 1.5) * gradient).sum().item())
    assert moves[1] == pytest.approx(moves[0], rel=0.08)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_each_expert_is_a_matrix_of_its_own(has_bfloat16, monkeypatch):
    class Experts(nn.Module):
        is_transposed = False

    monkeypatch.setattr(steps, "_cpu_has_bfloat16", lambda: has_bfloat16)
    experts = Experts()
    experts.weight = nn.Parameter(torch.zeros(3, 8, 25))
    gradient = torch.randn(3, 8, 25, generator=torch.Generator().manual_seed(0))
    experts.weight.grad = gradient * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    AdamMini(experts, lr=1, hidden="muon").step()  # 0.2 · √25 = 1
    tolerance = 0.03 if has_bfloat16 else 1e-5
    torch.testing.assert_close(
        experts.weight.data, -orthogonalize(gradient), atol=tolerance, rtol=0
    )


def test_embeddings_and_heads_are_not_hidden():
    llama = tiny_model(tie_word_embeddings=False)
    assert hidden_names(llama) == [name for name, _ in llama.named_parameters() if "_proj" in name]
    assert len(hidden_names(llama.model)) == len(hidden_names(llama))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    names = hidden_names(BertForSequenceClassification(BertConfig(**sizes)))
    assert len(names) == 7 and names[-1] == "bert.pooler.dense.weight"


def test_a_matrix_whose_blocks_were_chosen_stays_with_adam_mini():
    names = hidden_names(tiny_model(), overrides={"*.mlp.*": "row"}, single_value_block=True)
    assert {name.split(".")[-2] for name in names} == {"q_proj", "k_proj", "o_proj"}


def test_muon_is_refused_where_it_would_do_nothing():
    lora = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(InputError, match="no hidden matrix is trained"):
        AdamMini(lora, hidden="muon")
    with pytest.raises(InputError, match="plan=plan"), pytest.warns(match="guessed"):
        AdamMini(tiny_model().parameters(), hidden="muon")
