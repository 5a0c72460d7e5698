"""Two ranks with two pairs each must do what one process does with four.

Run as a script, this file is one rank.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.tensor import DTensor

from offprints.chipo_trl import ChiPOConfig, ChiPOTrainer
from offprints.shared.trl import _head
from testkit.ranks import run_two_ranks
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, build, checkpointing

LORA = {"peft_config": LoraConfig(r=4, lora_alpha=32, target_modules=["v_proj"])}
MODES = {
    "ddp": {},
    "ddp-accumulation": {"gradient_accumulation_steps": 2, **checkpointing(ChiPOConfig, True)},
    "ddp-lora": {"given": LORA},
    "ddp-precomputed": {"precompute_ref_log_probs": True},
    "fsdp2": {},
    "fsdp2-lora": {"given": LORA},
    "fsdp2-precomputed": {"precompute_ref_log_probs": True},
}


def train(mode, folder, ranks):
    options = {**MODES[mode], "per_device_train_batch_size": 4 // ranks, "learning_rate": 0.05}
    # Seven held-out pairs, so that one rank is given a duplicate, which must not count.
    held_out = Dataset.from_list(tiny_pairs(7, seed=1))
    options["given"] = {"eval_dataset": held_out, **options.get("given", {})}
    torch.manual_seed(0)
    trainer = build(ChiPOTrainer, ChiPOConfig, tiny_model(), folder, data=tiny_pairs(16), **options)
    trainer.train()

    logs = {**trainer.state.log_history[1], **trainer.evaluate()}
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()
    parameters = dict(trainer.model.named_parameters())
    return {
        "wrapper": type(trainer.model_wrapped).__name__,
        "logs": {name: value for name, value in logs.items() if "drift/" in name or name == "loss"},
        "weights": {
            name: (value.full_tensor() if isinstance(value, DTensor) else value).detach()
            for name, value in parameters.items()
        },
    }


def shard_on_cpu(create=Accelerator.__init__):
    """Accelerate offers FSDP to accelerators only, although torch's own runs on CPU ranks."""

    def create_sharded(self, *args, **kwargs):
        create(self, *args, **kwargs)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        )
        for state in (PartialState, AcceleratorState):
            state._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)

    return mock.patch.object(Accelerator, "__init__", create_sharded)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_two_ranks(__file__, folder)
    return folder


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_match_one_process(mode, folder, tmp_path):
    found, expected = torch.load(folder / f"{mode}.pt"), train(mode, tmp_path, ranks=1)
    assert found["wrapper"].startswith("FSDP" if "fsdp" in mode else "DistributedDataParallel")
    assert_same(found["weights"], expected["weights"])
    assert found["logs"] == pytest.approx(expected["logs"], abs=1e-3)
    assert abs(expected["logs"]["eval_drift/max_logratio"]) > 0.01


if __name__ == "__main__":
    _head.LOGIT_BUDGET = 500  # So that the ranks project different numbers of chunks.
    for mode in MODES:
        with shard_on_cpu() if "fsdp" in mode else nullcontext():
            outcome = train(mode, sys.argv[1], ranks=2)
        if torch.distributed.get_rank() == 0:
            torch.save(outcome, Path(sys.argv[1]) / f"{mode}.pt")
    torch.distributed.destroy_process_group()
