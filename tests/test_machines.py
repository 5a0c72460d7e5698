"""Each command that trains, started by Accelerate on two "machines", does what one process does."""

import json
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.torch import load_file

from testkit.commands import invoke
from testkit.ranks import run_two_machines
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same

PAIRS = "train --model model --data pairs.json --config sgd.yaml"
COMMANDS = {  # Each with the folder of its weights.
    "chipo_trl": (PAIRS, "."),
    "bmc_trl": (PAIRS, "."),
    "mixcpt": ("run --model model --domain texts.json --config stages.yaml", "cpt"),
    "geffect": (
        "unlearn model --forget forget.json --retain retain.json --objective ga --optimizer sgd",
        "model",
    ),
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("model")
    pairs = tiny_pairs(16)
    answers = [{"question": pair["prompt"], "answer": pair["chosen"]} for pair in pairs]
    texts = [{"text": pair["prompt"]} for pair in pairs]
    rows = {"pairs": pairs, "texts": texts, "forget": answers[:8], "retain": answers[8:]}
    for name, records in rows.items():
        Path(f"{name}.json").write_text(json.dumps(records))
    # Adam would magnify rounding errors in the smallest gradients.
    Path("sgd.yaml").write_text("optim: sgd\n")
    Path("stages.yaml").write_text("every_stage:\n  optim: sgd\n")


@pytest.mark.parametrize("package", COMMANDS)
def test_two_machines_match_one_process(package, files):
    command, folder = COMMANDS[package]
    arguments = [*command.split(), "--learning-rate=0.05", "--max-steps=3", "--json"]
    module = f"offprints.{package}"
    first, second = run_two_machines("-m", module, *arguments, "--batch-size=2", "--out=two")
    alone = invoke(
        import_module(f"{module}._cli.app").main, *arguments, "--batch-size=4", "--out=one"
    )

    assert json.loads(first).keys() == json.loads(alone.out).keys()
    assert not second
    found, expected, start = (
        load_file(place / "model.safetensors")
        for place in (Path("two", folder), Path("one", folder), Path("model"))
    )
    assert_same(found, expected)
    assert max((found[name] - start[name]).abs().max() for name in found) > 1e-3
