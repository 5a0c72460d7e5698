"""The modes in which a trainer on pairs, set to be plain DPO, must match stock DPOTrainer."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import DPOConfig, DPOTrainer

from offprints.shared.trainer.losses import LOSSES, SMOOTHED

from .tiny import tiny_model, tiny_pairs
from .training import assert_same, build, checkpointing, trained


def lora(**options):
    return LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], **options)


def trained_adapter():
    torch.manual_seed(1)
    return get_peft_model(tiny_model(), lora(init_lora_weights=False, task_type="CAUSAL_LM"))


def stock_and_ours(
    trainer_class, as_dpo, folder, make=tiny_model, *, ours=None, given=None, **options
):
    """Stock DPO and ours, alike. Stock is handed the reference that it would reload by name."""
    given = given or {}
    model = make()
    is_full = "peft_config" not in given and not hasattr(model, "peft_config")
    torch.manual_seed(DPOConfig.seed)
    stock_given = {"ref_model": make() if is_full else None, **given}
    stock = build(DPOTrainer, DPOConfig, model, folder / "stock", given=stock_given, **options)
    options |= {**as_dpo, "fast_path": True, **(ours or {})}
    classes = trainer_class, trainer_class.config_class
    return stock, build(*classes, make(), folder / "ours", given=given, **options)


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
    "synchronised reference": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    "streaming": {"data": Dataset.from_list(tiny_pairs()).to_iterable_dataset()},
    "padded to a multiple": {"pad_to_multiple_of": 8},
    "several epochs": {"max_steps": 7},
    "with sft": {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]},
    "length-desensitised": {"ld_alpha": 0.4},
    "length-desensitised, precomputed": {"ld_alpha": 0.4, "precompute_ref_log_probs": True},
    "weighted": {"use_weighting": True, "loss_type": ["sigmoid", "sft"], "learning_rate": 0.5},
    **{
        name: {"loss_type": [name], "learning_rate": 0.002 if name in ("ipo", "sppo_hard") else 0.2}
        for name in LOSSES
        if name not in SMOOTHED
    },
    **{name: {"loss_type": [name], "label_smoothing": 0.2} for name in SMOOTHED[1:]},
    "one pair": {"per_device_train_batch_size": 1},
}


ARCHITECTURES = ["gpt2", "qwen", "gemma", "gemma-short-window", "mixtral", "bloom"]
LONG_PAIRS = {
    "data": tiny_pairs(1, prompt=(3000, 3000), answer=(990, 1000)),
    "max_length": 4096,
    "max_steps": 2,
    "learning_rate": 0.002,
}


def quantised_pair(both, folder, device):
    """Stock DPO and ours, with LoRA on a 4-bit model."""
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(folder / "model")

    def quantised():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(
            folder / "model", quantization_config=config, device_map=device
        )

    options = {"given": {"peft_config": lora()}, "learning_rate": 0.005, "use_cpu": device == "cpu"}
    trainers = both(folder, quantised, **options)
    for weight in (weight for trainer in trainers for weight in trainer.model.parameters()):
        if weight.requires_grad:  # TRL may make adapters bfloat16, too coarse to compare.
            weight.data = weight.data.float()
    return trainers
