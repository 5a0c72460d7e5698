"""The trainer against a plain loop, and the callback against what really happened."""

import copy
import json
from dataclasses import astuple

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, PrinterCallback

from offprints.geffect import (
    GEffectCallback,
    UnlearningConfig,
    UnlearningTrainer,
    g_effect,
)
from offprints.shared.errors import InputError
from testkit.tiny import tiny_model

LORA = LoraConfig(r=4, lora_alpha=32, lora_dropout=0.3, target_modules=["v_proj"])


@pytest.fixture
def build(tmp_path, tokenizer, forget, retain):
    """Gives a trainer that takes three SGD steps on all of `forget`."""

    def trainer_of(model, given=None, **options):
        settings = {
            "use_cpu": model.device.type == "cpu",
            "optim": "sgd",
            "learning_rate": 0.05,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,  # Clipping would hide a wrong scale.
            "max_steps": 3,
            "per_device_train_batch_size": 4,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        args = UnlearningConfig(str(tmp_path), **settings | options)
        given = {"forget": forget, "retain": retain, "processing_class": tokenizer, **(given or {})}
        trainer = UnlearningTrainer(model, args, **given)
        trainer.remove_callback(PrinterCallback)
        return trainer

    return trainer_of


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def trained(trainer, **options):
    before = flat(trainer.model)
    trainer.train(**options)
    assert (flat(trainer.model) - before).abs().max() > 1e-4
    return flat(trainer.model)


@pytest.mark.parametrize(
    ("name", "regularizer"),
    [
        ("ga", None),
        ("wga", "gd"),
        ("npo", "kl"),
        ("tnpo", None),
        ("wtnpo", "rr"),
        ("simnpo", "gd"),
        ("po", "kl"),
        ("rmu", "rr"),
    ],
)
def test_training_is_sgd_on_the_papers_loss(
    name, regularizer, build, forget, retain, papers_loss, objective_of, device
):
    original = tiny_model("gpt2").double().to(device)  # It has dropout, which must be off.
    expected, losses = copy.deepcopy(original), []
    for _ in range(3):
        parts = [papers_loss(name, expected, original, row) for row in forget]
        loss = sum(part for part, _ in parts) / sum(count for _, count in parts)
        if regularizer:
            part, count = papers_loss(regularizer, expected, original, retain[0])
            loss = loss + 0.7 * part / count
        loss.backward()
        torch.optim.SGD(expected.parameters(), 0.05).step()
        expected.zero_grad()
        losses.append(loss.item())

    trainer = build(
        original,
        {"retain": retain[:1]},
        objective=objective_of(name),
        regularizer=regularizer,
        regularizer_weight=0.7 if regularizer else 1,
        per_device_train_batch_size=3,  # A batch of three and one of one.
        gradient_accumulation_steps=2,
    )
    torch.testing.assert_close(trained(trainer), flat(expected), rtol=0, atol=1e-9)
    assert [log["loss"] for log in trainer.state.log_history[:3]] == pytest.approx(losses, abs=1e-4)
    assert original.transformer.drop.p == 0.1


def test_kept_rows_and_refusals_are_drawn_afresh_at_each_step(build):
    step_loss = build(tiny_model(), objective="po")._step_loss
    batches = [step_loss.batch([0], step) for step in range(40)]
    assert {batch.retain[0] for batch in batches} == set(step_loss.sets[1])
    assert len({batch.forget[0] for batch in batches}) > 4


def test_npo_runs_the_original_once_and_keeps_no_copy(build):
    model, passes = tiny_model(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    trainer = build(model, objective="npo", regularizer="gd")
    trained(trainer)
    reference = trainer._step_loss.objective.reference
    assert len(passes) == 1 + 3 and reference.model is None and reference.weights is None


def test_lora_with_checkpointing_is_lora_beside_a_separate_original(build):
    options = {"objective": "tnpo", "regularizer": "kl"}
    plain = build(tiny_model(), {"peft_config": LORA, "reference": tiny_model()}, **options)
    expected = trained(plain)
    callback = GEffectCallback(1)
    trainer = build(tiny_model(), {"peft_config": LORA, "callbacks": [callback]}, **options)
    trainer.model.gradient_checkpointing_enable()
    torch.testing.assert_close(trained(trainer), expected)
    assert all("lora" in name for name in trainer._step_loss.objective.reference.weights)
    assert list(callback.history[0].layers) == ["block 0", "block 1"]


@pytest.mark.parametrize(
    ("objective", "regularizer", "lora"),
    [("wtnpo", "kl", None), ("po", "rr", LORA), ("rmu", "gd", None)],
)
def test_a_resumed_run_is_the_whole_run(objective, regularizer, lora, build, tmp_path):
    options = {"objective": objective, "regularizer": regularizer, "optim": "adamw_torch"}
    options |= {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 0.01}
    callbacks = GEffectCallback(2, budget=9), GEffectCallback(2, budget=9)
    whole, resumed = ({"peft_config": lora, "callbacks": [callback]} for callback in callbacks)
    expected = trained(build(tiny_model(), whole, save_strategy="steps", save_steps=1, **options))
    checkpoint = tmp_path / "checkpoint-1"
    found = trained(build(tiny_model(), resumed, **options), resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(found, expected)
    assert callbacks[0].history == callbacks[1].history and len(callbacks[1].history) == 3
    assert ("direction" in load_file(checkpoint / "unlearning.safetensors")) == (objective == "rmu")


def test_resuming_keeps_to_the_stored_reference_and_direction(build, tmp_path, forget):
    def resume(given=None, **options):
        trainer = build(tiny_model(seed=5), given, **options)
        return trained(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))

    saving = {"save_strategy": "steps", "save_steps": 1}
    for objective, seed in (("npo", 0), ("rmu", 9)):
        options = {"objective": objective, "regularizer": None}
        expected = trained(build(tiny_model(), **options, **saving))
        torch.testing.assert_close(resume(**options, seed=seed), expected)
    trained(build(tiny_model(), objective="ga", **saving))
    with pytest.raises(InputError, match="another original"):
        resume(objective="ga")
    with pytest.raises(InputError, match="other rows"):
        resume({"forget": forget[::-1]}, objective="ga")


@pytest.mark.parametrize("name", ["ga", "wga:alpha=1", "npo", "tnpo", "wtnpo", "rmu"])
def test_under_sgd_the_effect_predicts_the_change(name, build, drifted, tokenizer, forget, retain):
    (model, original), callback = drifted("gpt2"), GEffectCallback(1)
    expected = g_effect(model, tokenizer, forget, retain, name, reference=original)
    given = {"callbacks": [callback], "reference": original}
    build(model, given, objective=name, regularizer=None, learning_rate=1e-7, max_steps=2).train()
    first, second = callback.history
    assert astuple(first.effect) == pytest.approx(astuple(expected.total))
    for step in callback.history:
        by_sgd = [-step.learning_rate * effect for effect in astuple(step.effect)]
        assert astuple(step.measured) == pytest.approx(by_sgd, rel=1e-3, abs=0)
        assert astuple(step.predicted) == pytest.approx(by_sgd, rel=1e-5, abs=0)
    assert second.risk.forget - first.risk.forget == pytest.approx(first.measured.forget, abs=1e-14)


def test_under_adam_only_the_real_step_predicts_it(build):
    callback = GEffectCallback(2)
    options = {"objective": "ga", "optim": "adamw_torch", "learning_rate": 1e-6}
    trainer = build(tiny_model("gpt2").double(), {"callbacks": [callback]}, **options)
    trainer.train()
    for step in callback.history:
        assert astuple(step.measured) == pytest.approx(astuple(step.predicted), rel=0.02)
        assert step.measured.forget > 5 * -step.learning_rate * step.effect.forget > 0
    logs = trainer.state.log_history
    assert [log["step"] for log in logs if "loss" in log] == [1, 2, 3]
    effects = [(log["step"], log["g_effect/retain"]) for log in logs if "risk/forget" in log]
    assert effects == [(step.step, step.effect.retain) for step in callback.history]
    assert trainer.evaluate()["eval_retain_risk"] == callback.final.retain
    assert json.loads(trainer.args.to_json_string())["objective"] == "ga"


def test_the_callback_measures_in_full_precision_and_changes_nothing(
    build, tokenizer, forget, retain
):
    callback, options = GEffectCallback(1, retain=retain[:2]), {"objective": "ga", "bf16": True}
    watched = trained(build(tiny_model("gpt2"), {"callbacks": [callback]}, **options))
    assert watched.equal(trained(build(tiny_model("gpt2"), **options)))
    expected = g_effect(tiny_model("gpt2"), tokenizer, forget, retain[:2]).total
    assert astuple(callback.history[0].effect) == pytest.approx(astuple(expected), rel=1e-6)


def test_the_step_that_passes_the_budget_is_taken_back(build):
    options = {"objective": "ga", "regularizer": None, "max_steps": 9}
    free = GEffectCallback(1)
    build(tiny_model(), {"callbacks": [free]}, **options).train()
    damage = [step.risk.retain - free.history[0].risk.retain for step in free.history]
    assert max(damage[:6]) < damage[6]
    held = GEffectCallback(100, budget=(max(damage[:6]) + damage[6]) / 2)
    found = trained(build(tiny_model(), {"callbacks": [held]}, **options))
    assert (held.stopped_at, free.stopped_at) == (5, None)
    assert found.equal(trained(build(tiny_model(), **options | {"max_steps": 5})))
    assert held.final.retain == pytest.approx(free.history[5].risk.retain)


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ({"retain": None}, {}, "kl needs `retain`"),
        ({"retain": None, "callbacks": [GEffectCallback()]}, {"regularizer": None}, "rows to keep"),
        ({"callbacks": [GEffectCallback(), GEffectCallback()]}, {}, "Keep one"),
        ({"peft_config": LORA}, {"objective": "rmu:layer=0", "regularizer": None}, "higher"),
        ({}, {"objective": "kl"}, "cannot be the objective"),
        ({}, {"regularizer": "npo"}, "cannot be the regularizer"),
        ({}, {"regularizer": None, "regularizer_weight": 2}, "no regularizer"),
        ({}, {"label_smoothing_factor": 0.1}, "not supported"),
        ({}, {"objective": "ga", "learning_rate": 1e38, "max_steps": 9}, "Lower the learning"),
    ],
)
def test_what_cannot_be_honoured_is_refused(given, options, words, build):
    with pytest.raises(InputError, match=words):
        build(tiny_model(), given, **options).train()


@pytest.mark.parametrize("peft_config", [None, LORA])
def test_a_reference_that_is_the_model_itself_is_held_still(build, peft_config):
    def weights(is_given):
        model = tiny_model()
        given = {"peft_config": peft_config, "reference": model if is_given else None}
        return trained(build(model, given, objective="ga", regularizer="kl"))

    torch.testing.assert_close(weights(True), weights(False))


def test_a_checkpoint_on_other_frozen_weights_is_refused(build, tmp_path):
    options = {"objective": "npo", "regularizer": "gd", "save_strategy": "steps", "save_steps": 2}
    build(tiny_model(), {"peft_config": LORA}, **options).train()
    with pytest.raises(InputError, match="another original"):
        other = build(tiny_model(seed=1), {"peft_config": LORA}, **options)
        other.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize(("objective", "regularizer"), [("rmu", "kl"), ("ga", "rr")])
def test_a_loss_below_all_trainable_weights_is_refused(build, objective, regularizer):
    given = {"peft_config": LoraConfig(target_modules=["v_proj"], layers_to_transform=[1])}
    with pytest.raises(InputError, match="No trainable weight is below"):
        build(tiny_model(), given, objective=objective, regularizer=regularizer).train()


def test_half_precision_weights_keep_small_updates(build):
    model = tiny_model().bfloat16()
    before = model.model.layers[0].mlp.up_proj.weight.float().clone()
    build(model, objective="ga", optim="adamw_torch", learning_rate=1e-6).train()
    assert (model.model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.9


def test_a_run_that_would_change_nothing_is_refused(build):
    with pytest.raises(InputError, match="rate of zero"):
        build(tiny_model(), max_steps=1, lr_scheduler_type="linear").train()


def test_a_step_that_breaks_the_model_is_taken_back(build):
    model, watch = tiny_model(), GEffectCallback(budget=1.0)
    before = flat(model)
    trainer = build(model, {"callbacks": [watch]}, objective="ga")
    trainer.create_optimizer().register_step_post_hook(
        lambda *_: model.lm_head.weight.data.fill_(torch.nan)
    )
    trainer.train()
    assert watch.stopped_at == 0
    assert torch.equal(flat(model), before)


def test_the_last_step_is_measured(build):
    watch = GEffectCallback(every=5)
    build(tiny_model(), {"callbacks": [watch]}).train()
    assert [step.step for step in watch.history] == [0, 2]


def test_pythia_trains_with_eager_attention(tokenizer, forget, retain, tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = GPTNeoXConfig(vocab_size=50, intermediate_size=8, **sizes)
    model, seen = GPTNeoXForCausalLM(config), set()
    model.register_forward_pre_hook(lambda *_: seen.add(model.config._attn_implementation))
    args = UnlearningConfig(tmp_path, objective="npo", max_steps=2, save_strategy="no")
    UnlearningTrainer(model, args, forget=forget, retain=retain, processing_class=tokenizer).train()
    assert (seen, model.config._attn_implementation) == ({"eager"}, "sdpa")


def test_one_changed_frozen_value_stops_a_resume(tokenizer, forget, retain, tmp_path):
    def trainer(change):
        model = tiny_model()
        model.lm_head.requires_grad_(False).weight[-1, -1] += change
        args = UnlearningConfig(tmp_path, regularizer=None, max_steps=2, save_steps=1)
        return UnlearningTrainer(model, args, forget=forget, processing_class=tokenizer)

    trainer(0).train()
    with pytest.raises(ValueError, match="another original model"):
        trainer(1).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))


@pytest.mark.parametrize(("name", "regularizer"), [("gpt2", "kl"), ("llama", "rr")])
def test_offloading_changes_no_result(name, regularizer, build, device):
    def run(offload):
        watch = GEffectCallback(every=2, budget=0.02)
        options = {"objective": "ga", "regularizer": regularizer, "max_steps": 30}
        options |= {"learning_rate": 0.002, "offload": offload}
        trainer = build(tiny_model(name).to(device), {"callbacks": [watch]}, **options)
        weights, kept = trained(trainer), trainer._step_loss._reference.weights
        assert all(weight.is_cpu == (offload or device == "cpu") for weight in kept.values())
        measured = [[*astuple(step.effect), *astuple(step.predicted)] for step in watch.history]
        return weights, measured, watch.stopped_at

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-6)
