"""Two ranks with two pairs each must do what one process does with four."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from trl import DPOConfig

from offprints.shared.lm import scoring

from .sharding import shard_on_cpu
from .tiny import tiny_model, tiny_pairs
from .training import assert_same, build, checkpointing

_OWN = re.compile("drift/|^weights/")  # What the methods add to the logs.
LORA = {"peft_config": LoraConfig(r=4, lora_alpha=32, target_modules=["v_proj"])}
MODES = {
    "ddp": {},
    "ddp-accumulation": {"gradient_accumulation_steps": 2, **checkpointing(DPOConfig, True)},
    "ddp-lora": {"given": LORA},
    "ddp-precomputed": {"precompute_ref_log_probs": True},
    "fsdp2": {},
    "fsdp2-lora": {"given": LORA},
    "fsdp2-precomputed": {"precompute_ref_log_probs": True},
}


def train(trainer_class, mode, folder, ranks):
    options = {**MODES[mode], "per_device_train_batch_size": 4 // ranks, "learning_rate": 0.05}
    # Seven held-out pairs, so that one rank is given a duplicate, which must not count.
    held_out = Dataset.from_list(tiny_pairs(7, seed=1))
    options["given"] = {"eval_dataset": held_out, **options.get("given", {})}
    trainer = build(
        trainer_class,
        trainer_class.config_class,
        tiny_model(),
        folder,
        data=tiny_pairs(16),
        **options,
    )
    trainer.train()

    logs = {**trainer.state.log_history[1], **trainer.evaluate()}
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()
    parameters = dict(trainer.model.named_parameters())
    return {
        "wrapper": type(trainer.model_wrapped).__name__,
        "logs": {
            name: value for name, value in logs.items() if name == "loss" or _OWN.search(name)
        },
        "weights": {
            name: (value.full_tensor() if isinstance(value, DTensor) else value).detach()
            for name, value in parameters.items()
        },
    }


def be_a_rank(trainer_class, folder):
    """Train in every mode, and save what came of each."""
    scoring.LOGIT_BUDGET = 500  # So that the ranks project different numbers of chunks.
    for mode in MODES:
        with shard_on_cpu() if "fsdp" in mode else nullcontext():
            outcome = train(trainer_class, mode, folder, ranks=2)
        if torch.distributed.get_rank() == 0:
            torch.save(outcome, Path(folder) / f"{mode}.pt")
    torch.distributed.destroy_process_group()


def assert_ranks_match(trainer_class, mode, saved, scratch):
    """Compare what the ranks saved with one process, and return the logs."""
    found, expected = torch.load(saved / f"{mode}.pt"), train(trainer_class, mode, scratch, ranks=1)
    assert found["wrapper"].startswith("FSDP" if "fsdp" in mode else "DistributedDataParallel")
    assert_same(found["weights"], expected["weights"])
    assert found["logs"] == pytest.approx(expected["logs"], abs=1e-3)
    return expected["logs"]
