"""With α = 0 and γ = 1, ChiPOTrainer must end with the weights and logs of stock DPOTrainer."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import DPOConfig, DPOTrainer

from offprints.chipo_trl import ChiPOConfig, ChiPOTrainer
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, build, checkpointing, trained

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def lora(**options):
    return LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], **options)


def trained_adapter():
    torch.manual_seed(1)
    return get_peft_model(tiny_model(), lora(init_lora_weights=False, task_type="CAUSAL_LM"))


def both(folder, make=tiny_model, *, ours=None, given=None, **options):
    """Stock DPO and ours, alike. Stock is handed the reference that it would reload by name."""
    given = given or {}
    model = make()
    is_full = "peft_config" not in given and not hasattr(model, "peft_config")
    torch.manual_seed(0)  # Early TRL does not seed a new adapter.
    stock_given = {"ref_model": make() if is_full else None, **given}
    stock = build(DPOTrainer, DPOConfig, model, folder / "stock", given=stock_given, **options)
    torch.manual_seed(0)
    options |= {"alpha": 0, "fast_path": True, **(ours or {})}
    return stock, build(ChiPOTrainer, ChiPOConfig, make(), folder / "ours", given=given, **options)


def assert_same_training(stock, ours, atol=1e-5):
    torch.manual_seed(0)
    expected = trained(stock)
    torch.manual_seed(0)
    assert_same(trained(ours), expected, atol)
    for theirs, mine in zip(stock.state.log_history, ours.state.log_history, strict=True):
        shared = [name for name in theirs if not name.endswith(("runtime", "second", "flos"))]
        if theirs["step"] == 1:  # Every pair is a tie, which rounding decides.
            shared = [name for name in shared if name != "rewards/accuracies"]
        assert {name: mine[name] for name in shared} == pytest.approx(
            {name: theirs[name] for name in shared}, rel=1e-3, abs=1e-4
        )


HELD_OUT = {"eval_dataset": Dataset.from_list(tiny_pairs(6, seed=1))}
IMPLICIT = [
    {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
    for row in tiny_pairs(chat=True)
]
MODES = {
    "plain": {},
    "conversational": {"data": tiny_pairs(chat=True)},
    "implicit prompt": {"data": IMPLICIT},
    "slow path": {"ours": {"fast_path": False}},
    "auto path": {"ours": {"fast_path": "auto"}},
    "lora": {"given": {"peft_config": lora(task_type="CAUSAL_LM")}},
    "lora with checkpointing": {"given": {"peft_config": lora()}, **checkpointing(DPOConfig, True)},
    "trained adapter": {"make": trained_adapter},
    "precomputed": {"precompute_ref_log_probs": True, "given": HELD_OUT, "eval_strategy": "steps"},
    "precomputed adapter": {"make": trained_adapter, "precompute_ref_log_probs": True},
    "accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
    "uneven accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 5},
    "truncation": {"max_length": 16},
    "truncation from the left": {"max_length": 9, "truncation_mode": "keep_end"},
    "evaluation": {"given": HELD_OUT, "eval_strategy": "steps"},
    "checkpointing": checkpointing(DPOConfig, True),
    "reentrant checkpointing": checkpointing(DPOConfig, True, use_reentrant=True),
    "robust loss": {"loss_type": "robust", "label_smoothing": 0.2},
    "two losses": {"loss_type": ["hinge", "sigmoid"], "loss_weights": [0.3, 0.7]},
    "synchronised reference": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    "streaming": {"data": Dataset.from_list(tiny_pairs()).to_iterable_dataset()},
    "padded to a multiple": {"pad_to_multiple_of": 8},
    "one pair": {"per_device_train_batch_size": 1},
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_matches_stock(mode, tmp_path, device):
    assert_same_training(*both(tmp_path, use_cpu=device == "cpu", **MODES[mode]))


@pytest.mark.parametrize(
    "name", ["gpt2", "qwen", "gemma", "gemma-short-window", "mixtral", "bloom"]
)
def test_every_architecture_matches_stock(name, tmp_path, caplog):
    assert_same_training(*both(tmp_path, lambda: tiny_model(name), learning_rate=0.05))
    assert caplog.text.count("falls back") == (name in ("gemma-short-window", "bloom"))


def test_noise_is_not_shared_between_answers(tmp_path, caplog):
    stock, ours = both(tmp_path, neftune_noise_alpha=1.0)
    assert_same_training(stock, ours)
    assert caplog.text.count("falls back") == 1


def test_pairs_of_four_thousand_tokens_match_stock(tmp_path):
    data = tiny_pairs(1, prompt=(3000, 3000), answer=(990, 1000))
    options = {"max_length": 4096, "max_steps": 2, "learning_rate": 0.002}
    assert_same_training(*both(tmp_path, data=data, **options))


def test_mixed_precision_stays_close_to_stock(tmp_path, caplog, device):
    stock, ours = both(tmp_path, bf16=True, use_cpu=device == "cpu", max_steps=1)
    assert_same(trained(ours), trained(stock), atol=3e-3)
    assert "falls back" not in caplog.text


def test_qlora_matches_stock(tmp_path, device):
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(
        tmp_path / "model"
    )

    def quantised():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", quantization_config=config, device_map=device
        )

    options = {"given": {"peft_config": lora()}, "learning_rate": 0.002, "use_cpu": device == "cpu"}
    assert_same_training(*both(tmp_path, quantised, **options))


def test_compute_metrics_gets_the_logits_of_stock(tmp_path):
    seen = []

    def compute_metrics(prediction):
        seen.append(prediction.predictions)
        return {"answer": 42}

    for trainer in both(tmp_path, given={**HELD_OUT, "compute_metrics": compute_metrics}):
        assert trainer.evaluate()["eval_answer"] == 42
    assert_same(*seen)


def test_a_model_given_by_name_matches_stock(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    stock = build(DPOTrainer, DPOConfig, str(tmp_path / "model"), tmp_path)
    ours = build(ChiPOTrainer, ChiPOConfig, str(tmp_path / "model"), tmp_path, alpha=0)
    assert_same_training(stock, ours)
