"""`train` under ZeRO on two ranks must save the model that one process does."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.torch import load_file

from offprints.chipo_trl._cli.app import main
from testkit.commands import in_folder
from testkit.ranks import run_two_ranks
from testkit.sharding import deepspeed_on_cpu, zero_options
from testkit.training import assert_same

OPTIONS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "max_grad_norm": 0}
FLAGS = "--model", "model", "--data", "pairs.jsonl"


@pytest.mark.skipif(not find_spec("deepspeed"), reason="`nox -s deepspeed` runs this")
@pytest.mark.parametrize("stage", [2, 3], ids=["zero2", "zero3"])
def test_the_saved_model_is_whole(stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = in_folder(main)
    Path("alone.json").write_text(json.dumps(OPTIONS))
    Path("zero.json").write_text(json.dumps(OPTIONS | zero_options(stage)))
    assert command("train", *FLAGS, config="alone.json", batch_size=4, out="alone").code == 0
    run_two_ranks(__file__, "train", *FLAGS, "--config=zero.json", "--batch-size=2", "--out=zero")
    found, expected, start = (
        load_file(f"{folder}/model.safetensors") for folder in ("zero", "alone", "model")
    )
    assert_same(found, expected)
    assert max((found[name] - start[name]).abs().max() for name in start) > 1e-3


if __name__ == "__main__":
    with deepspeed_on_cpu():
        main(sys.argv[1:])
