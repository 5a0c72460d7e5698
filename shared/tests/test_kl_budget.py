import itertools
import math

import pytest
import torch
from peft import LoraConfig

from offprints.shared.trainer import kl_budget
from offprints.shared.trainer.config import PairConfig
from testkit.plain_dpo import PlainDPO
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, build, trained

LORA = {"peft_config": LoraConfig(r=4, lora_alpha=4, target_modules=["v_proj", "down_proj"])}


def trainer_of(folder, **options):
    return build(PlainDPO, PairConfig, tiny_model(), folder, **{"max_steps": 8} | options)


def kls(trainer):
    return [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]


def test_the_sampled_kl_is_the_one_that_enumeration_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(kl_budget, "SAMPLES", 4000)
    monkeypatch.setattr(kl_budget, "MOST_NEW_TOKENS", 2)
    given = {"ref_model": tiny_model(seed=1)}
    options = {"data": tiny_pairs(1), "per_device_train_batch_size": 1000, "fast_path": False}
    trainer = trainer_of(tmp_path, given=given, max_kl=math.inf, **options)
    prompt, size = trainer.train_dataset[0]["prompt_ids"], trainer.model.config.vocab_size
    answers = torch.tensor(list(itertools.product(range(size), repeat=2)))
    ids = torch.cat([torch.tensor(prompt).expand(len(answers), -1), answers], dim=1)
    policy, reference = (
        model(ids).logits[:, -3:-1].log_softmax(-1).gather(-1, answers[..., None])[..., 0].detach()
        for model in (tiny_model(), tiny_model(seed=1))
    )
    chances, ratios = policy.sum(dim=1).exp(), policy - reference
    ratios = ratios[:, 0] + ratios[:, 1] * (answers[:, 0] != 1)  # Nothing follows the end token.
    mean = (chances @ ratios).item()
    error = ((chances @ (ratios - mean) ** 2) / 4000).sqrt().item()
    assert mean > 20 * error
    assert trainer._budget.measure() == pytest.approx(mean, abs=4 * error)


@pytest.mark.parametrize("given", [{}, LORA], ids=["full", "lora"])
def test_it_stops_with_the_last_weights_within_the_budget(given, tmp_path):
    watched = trainer_of(tmp_path, given=given, max_kl=math.inf, kl_steps=2)
    assert_same(trained(watched), trained(trainer_of(tmp_path, given=given)), atol=0)
    drift = kls(watched)
    assert len(drift) == 4 and max(drift[:2]) < drift[2]

    stopped = trainer_of(tmp_path, given=given, max_kl=(max(drift[:2]) + drift[2]) / 2, kl_steps=2)
    assert_same(
        trained(stopped), trained(trainer_of(tmp_path, given=given, max_steps=4)), atol=1e-6
    )
    assert (stopped.state.global_step, stopped.state.log_history[-2]["kept_step"]) == (6, 4)


def test_a_resumed_run_goes_back_to_weights_from_before_its_checkpoint(tmp_path):
    (watched := trainer_of(tmp_path, max_kl=math.inf, kl_steps=4)).train()
    options = {
        "max_kl": sum(kls(watched)) / 2,
        "kl_steps": 4,
        "save_strategy": "steps",
        "save_steps": 6,
    }
    expected = trained(trainer_of(tmp_path, **options))
    resumed = trained(
        trainer_of(tmp_path, **options), resume_from_checkpoint=str(tmp_path / "checkpoint-6")
    )
    assert_same(resumed, expected, atol=0)
    assert_same(resumed, trained(trainer_of(tmp_path / "short", max_steps=4)), atol=1e-6)


def test_the_last_step_is_checked_whatever_the_interval(tmp_path, caplog):
    trainer = trainer_of(tmp_path, max_kl=1e-6, max_steps=3, kl_steps=100)
    trainer.train()
    assert_same(trainer.model.state_dict(), tiny_model().state_dict(), atol=0)
    assert "no training" in caplog.text
