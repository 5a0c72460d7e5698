import csv
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import Dataset
from safetensors.torch import load_file

from offprints.chipo_trl import ChiPOTrainer
from offprints.shared.trainer import hardware, resume
from testkit.files import failing_writes, snapshot
from testkit.tiny import tiny_pairs
from testkit.training import assert_same


def saved(folder="out"):
    return load_file(Path(folder, "model.safetensors"))


def result(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["data"]


def test_trains_and_saves_a_model_with_its_card_result_and_figure(command):
    outcome = command("train", max_steps=3, eval_data="pairs.jsonl")
    assert (outcome.code, outcome.err) == (0, "")
    assert all(word in outcome.out for word in ("step 3", "held out", "0.693"))
    files = {path.name for path in Path("out").iterdir()}
    assert {"README.md", "result.json", "tokenizer.json", "training.png"} <= files
    assert not saved()["lm_head.weight"].equal(saved("model")["lm_head.weight"])


def test_a_spreadsheet_and_a_data_set_train_like_json_lines(command):
    with Path("pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["My pairs"], ["Prompt", "Chosen ", "Rejected"], *map(dict.values, tiny_pairs())]
        csv.writer(file, delimiter=";").writerows(rows)
    Dataset.from_list(tiny_pairs()).to_parquet("hub/train.parquet")
    for index, data in enumerate(("pairs.jsonl", "pairs.csv", "hub")):
        result(command("train", "--json", data=data, out=f"out{index}", max_steps=2))
        assert_same(saved(f"out{index}"), saved("out0"), atol=0)


def test_chat_makes_messages_of_plain_text(command):
    Path("chat.json").write_text(json.dumps(tiny_pairs(chat=True)))
    result(command("train", "--json", "--chat", max_steps=2))
    result(command("train", "--json", data="chat.json", out="messages", max_steps=2))
    assert_same(saved(), saved("messages"), atol=0)


def test_a_trl_style_config_is_read_and_flags_override_it(command):
    Path("run.yaml").write_text(
        "model_name_or_path: model\ndataset_name: pairs.jsonl\noutput_dir: out\n"
        "learning_rate: 5e-3\nbeta: 0.3\nmax_steps: 9\neval_strategy: no\nloss_type: robust\n"
        "use_peft: yes\nlora_r: 2\nlora_target_modules: all-linear\n"
    )
    unset = dict.fromkeys(("model", "data", "out", "learning_rate"))
    settings = result(command("train", "--json", config="run.yaml", max_steps=2, **unset))[
        "settings"
    ]
    assert [settings[name] for name in ("learning_rate", "beta", "max_steps")] == [0.005, 0.3, 2]
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2


def test_losses_are_combined_by_flags_as_by_a_config(command):
    Path("run.yaml").write_text("loss_type: [sigmoid, sft]\nloss_weights: [1, 0.2]\n")
    flags = "--loss-type", "sigmoid", "sft", "--loss-weights", 1, 0.2
    history = result(command("train", *flags, "--json", max_steps=2))["history"]
    result(command("train", "--json", config="run.yaml", out="configured", max_steps=2))
    assert history[0]["loss"] > math.log(2) + 0.1
    assert_same(saved(), saved("configured"), atol=0)


def test_a_trained_adapter_is_its_own_reference(command):
    result(command("train", "--json", lora=2, max_steps=3))
    history = result(command("train", "--json", model="out", out="more", max_steps=2))["history"]
    assert history[0]["loss"] == pytest.approx(math.log(2))
    assert history[1]["loss"] != pytest.approx(math.log(2))


@pytest.mark.parametrize("stop", ["interrupt", "crash"])
def test_a_stopped_run_resumes_to_the_same_weights(command, monkeypatch, stop):
    result(command("train", "--json", out="whole", max_steps=5))
    step = ChiPOTrainer.training_step

    def stopping_step(self, *args, **kwargs):
        if self.state.global_step == 2 and stop == "interrupt":
            signal.raise_signal(signal.SIGINT)
        if self.state.global_step == 3:
            Path("out/checkpoint-4").mkdir()  # As if it died while saving.
            raise MemoryError
        return step(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(ChiPOTrainer, "training_step", stopping_step)
        patch.setattr(resume, "CHECKPOINT_SECONDS", 0 if stop == "crash" else 600)
        assert command("train", max_steps=5).code == (130 if stop == "interrupt" else 2)
    command("train", max_steps=6).assert_refused("another run")

    resumed = command("train", "--json", max_steps=5)
    assert "checkpoint-3" in resumed.err
    assert [entry["step"] for entry in result(resumed)["history"]] == [1, 2, 3, 4, 5, 5]
    assert_same(saved(), saved("whole"))
    assert not list(Path("out").glob("checkpoint-*"))


def test_a_folder_is_never_overwritten_by_accident(command):
    first = result(command("train", "--json", lora=2, max_steps=1))
    again = command("train", "--json", lora=2, max_steps=1)
    assert (result(again), "already holds" in again.err) == (first, True)
    command("train", max_steps=1).assert_refused("--overwrite")
    command("train", "--overwrite", out="model").assert_refused("another --out")
    result(command("train", "--json", "--overwrite", max_steps=1))
    assert not Path("out/adapter_config.json").exists()


def test_overwrite_spares_its_source_the_users_files_and_the_old_model_until_the_end(command):
    result(command("train", "--json", max_steps=1))
    result(command("train", "--json", model="out", out="adapter", lora=2, max_steps=1))
    command("train", "--overwrite", model="adapter").assert_refused("starts from out")

    before = snapshot("out")
    command("train", "--overwrite", learning_rate=1e12).assert_refused("diverged")
    with failing_writes("result.json"):
        command("train", "--overwrite", max_steps=2).assert_refused("No space")
    assert before.items() <= snapshot("out").items()
    assert "already holds" in command("train", max_steps=1).err
    Path("out/adapter_notes.txt").write_text("mine")
    result(command("train", "--json", "--overwrite", max_steps=1))
    assert Path("out/adapter_notes.txt").exists()


def test_a_run_interrupted_in_its_last_step_takes_no_more(command, monkeypatch):
    result(command("train", "--json", max_steps=1))
    whole, step, steps = saved(), ChiPOTrainer.training_step, []

    def interrupted_step(self, *args, **kwargs):
        steps.append(signal.raise_signal(signal.SIGINT))
        return step(self, *args, **kwargs)

    monkeypatch.setattr(ChiPOTrainer, "training_step", interrupted_step)
    assert command("train", "--overwrite", max_steps=1).code == 130
    assert (
        result(command("train", "--json", "--overwrite", max_steps=1))["steps"] == len(steps) == 1
    )
    assert_same(saved(), whole, atol=0)


def test_a_saved_data_set_is_not_its_own_held_out_split(command):
    Dataset.from_list(tiny_pairs()).save_to_disk("saved")
    Path("run.yaml").write_text("eval_strategy: epoch")
    command("train", data="saved", config="run.yaml").assert_refused("--eval-data")


GOOD = '{"prompt": "a", "chosen": "b", "rejected": "c"}'


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a", "chosen": "b"}', "'rejected' is missing"),
        ('{"task": "a", "chosen": "b", "rejected": "c"}', "'prompt' is missing"),
        (GOOD.replace('"b"', '""'), "'chosen' is empty"),
        (GOOD.replace('"b"', "7"), "'chosen' is 7"),
        (GOOD.replace('"b"', '"\\ud83d"'), "half of a Unicode character"),
        (GOOD.replace('"a"', '[{"role": "user", "text": "a"}]'), "not a message"),
        (GOOD[:-1], "not valid JSON"),
        (GOOD.replace('"a"', f'"{"a" * 40}"'), "fill `max_length`"),
        (json.dumps(tiny_pairs(1, chat=True)[0]), "others are lists of messages"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_written(command, line, words):
    Path("bad.jsonl").write_text(f"{GOOD}\n\n{line}\n{GOOD}\n")
    command("train", data="bad.jsonl", max_length=32).assert_refused("bad.jsonl, line 3", words)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"model": "./nowhere"}, "./nowhere"),
        ({"model": None}, "--model is missing"),
        ({"data": "nothing.csv"}, "nothing.csv"),
        ({"alpha": -1}, "alpha"),
        ({"learning_rate": 1e12}, "diverged"),
        ({"learning_rate": "inf", "max_steps": 1}, "diverged"),
        ({"max_steps": -2}, "--max-steps"),
        ({"max_length": 9000}, "8192 positions"),
        ({"out": "pairs.jsonl"}, "is a file"),
    ],
)
def test_a_bad_flag_is_named(command, flags, words):
    command("train", **flags).assert_refused(words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rat: 1", "Did you mean 'learning_rate'"),
        ("beta: high", "beta is 'high'"),
        ("beta: 1\nbeta: 2", "line 2"),
        ("- beta", "no options"),
        ("lora_r: 4", "use_peft"),
        ("eval_strategy: steps", "--eval-data"),
        ("do_eval: true", "--eval-data"),
        ("do_train: false", "do_train"),
        ("use_dora: true", "use_peft"),
        ("dtype: bf16", "bfloat16"),
        ("dataset_train_split: train[:2]", "dataset_train_split"),
        ("label_smoothing_factor: 0.1", "label_smoothing_factor"),
    ],
)
def test_a_bad_config_is_named(command, text, words):
    Path("run.yaml").write_text(text)
    command("train", config="run.yaml").assert_refused(words)


def test_a_model_too_large_is_refused_unless_told(command, monkeypatch):
    monkeypatch.setattr(hardware, "_memory", lambda _: 1000)
    monkeypatch.setattr(hardware.devices, "free_memory", lambda *_, **__: 1000)
    command("train").assert_refused("GiB", "--ignore-size")
    settings = result(command("train", "--json", "--ignore-size", max_steps=1))["settings"]
    assert any(value is True for name, value in settings.items() if "checkpointing" in name)


def test_help_imports_no_heavy_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "offprints.chipo_trl", "train", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--max-steps" in done.stdout
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}
