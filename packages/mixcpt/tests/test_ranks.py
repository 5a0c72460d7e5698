"""Two ranks must do what one process does. Run as a script, this file is both."""

import gc
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import testkit
from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, adapt
from offprints.mixcpt._method import selection, stages
from testkit.pair_ranks import LORA, shard_on_cpu
from testkit.servers import free_port
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build

MODES = {
    "ddp-cache": {"gradient_accumulation_steps": 2, "teacher_cache": "cache"},
    "ddp-lora-packed": {
        "given": LORA,
        "packing": True,
        "packing_strategy": "wrapped",
        "max_length": 9,
    },
    "fsdp2": {"gradient_accumulation_steps": 2},
    "fsdp2-tied-cache": {"teacher_cache": "cache", "max_steps": 6},
    "fsdp2-lora": {"given": LORA, "swap": True},
    "ddp-by-source": {},
    "fsdp2-by-source": {},
}


def texts(count, seed):
    return [{"text": row["prompt"] + row["chosen"]} for row in tiny_pairs(count, seed=seed)]


def ids(count, seed):
    rows = tiny_tokenizer()([row["text"] for row in texts(count, seed)])["input_ids"]
    return Dataset.from_dict({"input_ids": rows})


def train(mode, folder, ranks):
    options = {**MODES[mode], "per_device_train_batch_size": 4 // ranks, "learning_rate": 0.05}
    if "teacher_cache" in options:
        options["teacher_cache"] = Path(folder, mode)
    # Seven held-out rows, so that one rank is given a duplicate, which must not count.
    options["given"] = {"eval_dataset": ids(7, 1), **options.get("given", {})}
    model = tiny_model(tie_word_embeddings="tied" in mode)
    data = ids(16, 0)
    if "by-source" in mode:  # In each step only one rank has a general row.
        data = data.add_column("source", ["domain", "domain", "domain", "general"] * 4)
        options["train_sampling_strategy"] = "sequential"
    trainer = build(MixCPTTrainer, MixCPTConfig, model, folder, data=data, **options)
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


def run(folder, out, ranks, **more):
    pairs = tiny_pairs(8)
    instructions = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in pairs]
    options = {"per_device_train_batch_size": 4 // ranks, "max_steps": 2, "max_length": 40}
    options |= {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True}
    sources = texts(16, 0), instructions, pairs
    adapt(folder / "model", *sources, out=folder / out, every_stage=options, eval_tokens=8, **more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    environment = {**os.environ, "PYTHONPATH": str(Path(testkit.__file__).parents[1])}
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True, timeout=600)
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


def be_a_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    selection.BLOCK_ROWS = stages.BLOCK_ROWS = 3  # So that both ranks have rows to score.
    run(folder, "two", ranks=2, keep_instructions=4)
    run(folder, "two", ranks=2, overwrite=True)
    for mode in MODES:
        with shard_on_cpu() if "fsdp" in mode else nullcontext():
            outcome = train(mode, folder, ranks=2)
        if rank == 0:
            torch.save(outcome, folder / f"{mode}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # Importing takes longer than all the training, so it is done once and the ranks are forked.
    import peft.tuners.lora.bnb  # noqa: F401

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback)
    gc.freeze()
    torch.multiprocessing.start_processes(be_a_rank, (Path(sys.argv[1]),), 2, start_method="fork")
