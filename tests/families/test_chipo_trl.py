import json
from pathlib import Path

import pytest
from peft import LoraConfig

from offprints.chipo_trl import ChiPOConfig, ChiPOTrainer
from offprints.chipo_trl._adapters import reward_model
from offprints.chipo_trl._cli.app import main
from offprints.shared import lm
from testkit.commands import invoke
from testkit.families import save_family
from testkit.tiny import tiny_pairs
from testkit.training import assert_same, build, trained

REFUSED = {}


@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
def test_the_fast_path_trains_to_the_slow_ones_weights(checkpoint, has_lora):
    def weights(fast_path):
        model = lm.load_causal_lm(checkpoint)
        given = {
            "processing_class": lm.load_tokenizer(checkpoint),
            "peft_config": LoraConfig(r=2, **lm.lora_options(model)) if has_lora else None,
        }
        options = {
            "max_steps": 2,
            "learning_rate": 0.05,
            "fast_path": fast_path,
        }
        pairs = tiny_pairs(2)  # Shorter than the sliding windows, so that prompts are shared.
        return trained(
            build(ChiPOTrainer, ChiPOConfig, model, "out", data=pairs, given=given, **options)
        )

    assert_same(weights(True), weights(False), atol=1e-4)


def test_a_sweep_samples_where_the_answer_begins(checkpoint, monkeypatch):
    prompts, sample = [], lm.sample
    monkeypatch.setattr(lm, "sample", lambda *a, **k: prompts.extend(a[2]) or sample(*a, **k))
    monkeypatch.setattr(reward_model.RewardModel, "__call__", lambda _, __, texts: [1] * len(texts))
    Path("pairs.json").write_text(json.dumps(tiny_pairs(2)))
    Path("held.json").write_text('[{"prompt": "Why?", "chosen": "So.", "rejected": "No."}]')
    outcome = invoke(
        *(main, "sweep", "--model", checkpoint, "--data", "pairs.json", "--chat", "--json"),
        *("--eval-data", "held.json", "--system", "Be brief.", "--lora", 2, "--out", "out"),
        *("--betas", 0.1, "--max-steps", 1, "--learning-rate", 0.05, "--samples", 2),
        *("--max-new-tokens", 2, "--reward-model", save_family("Qwen3", "judge", classifier=True)),
    )
    reference, *arms = json.loads(outcome.out)["data"]["points"]
    assert reference["kl"]["mean"] == 0 < min(arm["kl"]["mean"] for arm in arms)
    template = lm.ChatTemplate(lm.load_tokenizer(checkpoint), system="Be brief.")
    assert prompts == [template.encode("Why?")] * 6
