"""In Hugging Face and TRL trainers."""

import pytest
import torch
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from offprints.adam_mini import AdamMini, use_adam_mini
from offprints.shared.errors import InputError
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, build, trained

SETTINGS = {
    "optim": "adamw_torch",
    "learning_rate": 0.01,
    "weight_decay": 0.5,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-4,
    "lr_scheduler_type": "linear",
    "max_grad_norm": 1,
    "max_steps": 4,
}
SAVING = {"save_strategy": "steps", "save_steps": 2}
AS_ADAMW = {"overrides": {"*": "entry"}}


def sft(folder, **options):
    data = [{"text": pair["prompt"]} for pair in tiny_pairs()]
    return build(SFTTrainer, SFTConfig, tiny_model(), folder, data=data, **SETTINGS | options)


def dpo(folder, **options):
    torch.manual_seed(0)
    given = {"peft_config": LoraConfig(r=4, target_modules=["q_proj", "v_proj"])}
    return build(DPOTrainer, DPOConfig, tiny_model(), folder, given=given, **SETTINGS | options)


@pytest.mark.parametrize("make", [sft, dpo])
def test_takes_every_setting_from_the_trainer(make, tmp_path):
    expected = trained(make(tmp_path))
    assert_same(trained(use_adam_mini(make(tmp_path), **AS_ADAMW)), expected)

    trainer = use_adam_mini(make(tmp_path))
    found, optimizer = trained(trainer), trainer.optimizer.optimizer
    assert type(optimizer) is AdamMini
    assert max((found[name] - expected[name]).abs().max() for name in found) > 1e-3
    query = trainer.model.get_decoder().layers[0].self_attn.q_proj
    weight, blocks = (query.weight, 2) if make is sft else (query.lora_A.default.weight, 4)
    assert optimizer.state[weight]["exp_avg_sq"].shape == (blocks,)
    assert set(optimizer.state) == {p for p in trainer.model.parameters() if p.requires_grad}


@pytest.mark.parametrize(
    ("make", "options"), [(sft, {}), (dpo, {}), (sft, {"momentum": "int8", "hidden": "muon"})]
)
def test_resumes_exactly(make, options, tmp_path):
    expected = trained(use_adam_mini(make(tmp_path, **SAVING), **options))
    trainer = use_adam_mini(make(tmp_path), **options)
    found = trained(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(found, expected, atol=0)
    if options:
        state = trainer.optimizer.state[trainer.model.model.layers[0].mlp.up_proj.weight]
        assert state.keys() == {"step", "exp_avg_int8", "exp_avg_scale"}


def test_honours_the_models_no_weight_decay(tmp_path, monkeypatch):
    trainer = use_adam_mini(sft(tmp_path))
    decoder = trainer.model.model
    monkeypatch.setattr(type(decoder), "no_weight_decay", lambda _: {"embed_tokens"}, raising=False)
    group = trainer.create_optimizer().param_groups[0]
    exempt = [p for p, decays in zip(group["params"], group["decays"], strict=True) if not decays]
    assert len(exempt) == 1 and exempt[0] is decoder.embed_tokens.weight


def test_resumes_a_run_of_adamw(tmp_path):
    expected, checkpoint = trained(sft(tmp_path, **SAVING)), str(tmp_path / "checkpoint-2")
    trainer = use_adam_mini(sft(tmp_path), **AS_ADAMW)
    assert_same(trained(trainer, resume_from_checkpoint=checkpoint), expected)


def test_reads_the_rate_when_training_starts(tmp_path):
    trainer = use_adam_mini(sft(tmp_path), single_value_block=True, momentum_dtype=torch.bfloat16)
    trainer.args.learning_rate = 0.03
    trainer.train()
    assert [group["initial_lr"] for group in trainer.optimizer.param_groups] == [0.03, 0.03]
    state = trainer.optimizer.state[trainer.model.model.layers[0].self_attn.v_proj.weight]
    assert (state["exp_avg"].dtype, len(state["exp_avg_sq"])) == (torch.bfloat16, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda trainer: trainer.create_optimizer(), "already has an optimiser"),
        (use_adam_mini, "already has an optimiser"),
        (lambda trainer: setattr(trainer, "is_deepspeed_enabled", True), "FSDP2"),
        (lambda trainer: setattr(trainer.args, "optim_args", "rank=4"), "optim_args"),
    ],
)
def test_refuses_a_trainer_that_would_not_use_it(change, words, tmp_path):
    change(trainer := sft(tmp_path))
    with pytest.raises(InputError, match=words):
        use_adam_mini(trainer)


def test_stops_a_trainer_that_builds_its_own_optimiser(tmp_path):
    trainer = use_adam_mini(sft(tmp_path))
    adamw = torch.optim.AdamW(trainer.model.parameters())
    trainer.create_optimizer = lambda *_: setattr(trainer, "optimizer", adamw)
    with pytest.raises(InputError, match="built AdamW"):
        trainer.train()
