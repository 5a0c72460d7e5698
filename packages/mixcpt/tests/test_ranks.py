"""Two ranks must do what one process does. Run as a script, this file is one rank."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, _selection, _stages, adapt
from testkit.pair_ranks import LORA, shard_on_cpu
from testkit.ranks import run_two_ranks
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build

MODES = {
    "ddp": {"gradient_accumulation_steps": 2},
    "ddp-lora-packed": {
        "given": LORA,
        "packing": True,
        "packing_strategy": "wrapped",
        "max_length": 9,
    },
    "ddp-cache": {"teacher_cache": "cache", "max_steps": 6},
    "fsdp2": {"gradient_accumulation_steps": 2},
    "fsdp2-tied-cache": {"teacher_cache": "cache", "max_steps": 6},
    "fsdp2-lora": {"given": LORA},
}


def texts(count, seed):
    return [{"text": row["prompt"] + row["chosen"]} for row in tiny_pairs(count, seed=seed)]


def train(mode, folder, ranks):
    options = {**MODES[mode], "per_device_train_batch_size": 4 // ranks, "learning_rate": 0.05}
    if "teacher_cache" in options:
        options["teacher_cache"] = Path(folder, mode)
    # Seven held-out rows, so that one rank is given a duplicate, which must not count.
    options["given"] = {"eval_dataset": Dataset.from_list(texts(7, 1)), **options.get("given", {})}
    model = tiny_model(tie_word_embeddings="tied" in mode)
    trainer = build(MixCPTTrainer, MixCPTConfig, model, folder, data=texts(16, 0), **options)
    trainer.train()
    logs = {**trainer.state.log_history[1], **trainer.evaluate()}
    for module in trainer.model.modules():
        getattr(module, "reshard", lambda: None)()
    return {
        "wrapper": type(trainer.model_wrapped).__name__,
        "is_chunked": trainer._head.linear is not None,
        "logs": [logs[name] for name in ("loss", "teacher_kl", "num_tokens", "eval_lssd_loss")],
        "weights": {
            name: (value.full_tensor() if isinstance(value, DTensor) else value).detach()
            for name, value in trainer.model.named_parameters()
        },
    }


def run(folder, out, ranks):
    pairs = tiny_pairs(8)
    instructions = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in pairs]
    options = {"per_device_train_batch_size": 4 // ranks, "max_steps": 2, "max_length": 40}
    options |= {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True}
    sources = texts(16, 0), instructions, pairs
    adapt(folder / "model", *sources, out=folder / out, every_stage=options, eval_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    run_two_ranks(__file__, folder)
    return folder


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_match_one_process(mode, folder, tmp_path):
    found, expected = torch.load(folder / f"{mode}.pt"), train(mode, tmp_path, ranks=1)
    assert found["wrapper"].startswith("FSDP" if "fsdp" in mode else "DistributedDataParallel")
    assert found["is_chunked"]
    assert_same(found["weights"], expected["weights"])
    assert found["logs"] == pytest.approx(expected["logs"], abs=1e-4)
    assert expected["logs"][1] > 1e-4


def test_two_ranks_make_the_same_three_stage_run(folder):
    run(folder, "one", ranks=1)
    assert_same(*(load_file(folder / out / "dpo/model.safetensors") for out in ("two", "one")))
    manifests = (json.loads((folder / out / "manifest.json").read_text()) for out in ("two", "one"))
    first, second = (manifest["data"]["selections"]["preferences"] for manifest in manifests)
    assert [pick["origin"] for pick in first["picks"]] == [p["origin"] for p in second["picks"]]


if __name__ == "__main__":
    _selection.BLOCK_ROWS = _stages.BLOCK_ROWS = 3  # So that both ranks have rows to score.
    run(Path(sys.argv[1]), "two", ranks=2)
    for mode in MODES:
        with shard_on_cpu() if "fsdp" in mode else nullcontext():
            outcome = train(mode, sys.argv[1], ranks=2)
        if torch.distributed.get_rank() == 0:
            torch.save(outcome, Path(sys.argv[1], f"{mode}.pt"))
    torch.distributed.destroy_process_group()
