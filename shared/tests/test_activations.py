"""Layers are recomputed only as far as memory needs it, and the weights come out the same."""

from collections import Counter

import pytest
from peft import LoraConfig

from offprints.shared.trainer import activations
from offprints.shared.trainer.config import PairConfig
from testkit.plain_dpo import PlainDPO
from testkit.tiny import tiny_model
from testkit.training import assert_same, build, checkpointing, trained

LAYERS = 12


def train(folder, device, setting, lora):
    """The weights after a step, and the layers that its backward pass ran again."""
    given = {"peft_config": LoraConfig(r=2, lora_alpha=64, target_modules=["v_proj"])}
    options = {"max_steps": 1, "use_cpu": device == "cpu", **checkpointing(PairConfig, setting)}
    model, calls = tiny_model(num_hidden_layers=LAYERS), Counter()
    for number, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_pre_hook(
            lambda _, inputs, number=number: calls.update([number] * inputs[0].requires_grad)
        )
    trainer = build(PlainDPO, PairConfig, model, folder, given=given if lora else None, **options)
    return trained(trainer), [number for number, count in sorted(calls.items()) if count > 1]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_later_layers_are_recomputed_as_memory_runs_out(lora, device, tmp_path, monkeypatch):
    expected, recomputed = train(tmp_path, device, True, lora)
    assert len(recomputed) == LAYERS  # A user's own choice stands.
    weights, recomputed = train(tmp_path, device, None, lora)
    assert_same(weights, expected)
    assert not recomputed

    counts = []
    for spare in (0, 2.5e6):
        monkeypatch.setattr(activations._Allowance, "_spare", lambda _, spare=spare: spare)
        weights, recomputed = train(tmp_path, device, None, lora)
        assert_same(weights, expected)
        assert recomputed == list(range(LAYERS - len(recomputed), LAYERS))
        counts.append(len(recomputed))
    assert 0 < counts[1] < counts[0] == LAYERS
