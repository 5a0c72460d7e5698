"""The commands, the README's examples, and a real model."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from offprints.adam_mini import AdamMini
from offprints.adam_mini._cli import demo
from offprints.adam_mini._cli.app import main
from offprints.adam_mini._cli.demo import Recipe, state_bytes
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.tiny import tiny_model

EXAMPLES = readme_examples(Path(__file__).parents[1] / "README.md")


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model whose folder holds only its configuration."""
    monkeypatch.chdir(tmp_path)
    model = tiny_model("gpt2", architectures=["GPT2LMHeadModel"])
    model.config.save_pretrained("model")
    return model


def planned(*arguments):
    outcome = invoke(main, "plan", *arguments, "--json")
    assert outcome.code == 0, outcome
    return json.loads(outcome.out)["data"]


def test_smollm2_keeps_just_over_half_of_adamws_state():
    data = planned("HuggingFaceTB/SmolLM2-135M")
    assert (data["weights"], data["blocks"]) == (134_515_008, 182_053)
    assert (data["adamw_bytes"], data["adam_mini_bytes"]) == (1_076_120_064, 538_788_244)
    assert sum(row["tensors"] for row in data["parameters"]) == 272


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_plan_counts_the_bytes_that_the_optimisers_then_hold(model, dtype):
    data = planned("model", "--dtype", dtype)
    model.to(getattr(torch, dtype))(torch.arange(4)[None]).logits.sum().backward()
    mini, adamw = AdamMini(model), torch.optim.AdamW(model.parameters())
    mini.step(), adamw.step()
    assert data["adam_mini_bytes"] == state_bytes(mini)
    assert data["adamw_bytes"] == state_bytes(adamw) - 4 * len(adamw.state)  # Less its counters.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_plan_prints_the_bytes_that_int8_then_holds(model, dtype):
    model.to(getattr(torch, dtype))(torch.arange(4)[None]).logits.sum().backward()
    (mini := AdamMini(model, momentum="int8")).step()
    printed = invoke(main, "plan", "model", "--dtype", dtype).out
    assert f'With momentum="int8", it is {state_bytes(mini) / 1000:.2f} kB' in printed


def test_plan_prints_a_table_and_saves_it_with_a_figure(model):
    outcome = invoke(main, "plan", "model/config.json", "--out", "out")
    (row,) = (line for line in outcome.out.splitlines() if "c_attn.weight" in line)
    assert row.split()[:3] == ["transformer.h.*.attn.c_attn.weight", "2", "qkv"]
    saved = json.loads(Path("out/plan.json").read_text())
    assert (saved["format"], saved["version"]) == ("adam-mini/plan", 1)
    assert saved["data"]["parameters"] == planned("model")["parameters"]
    assert Path("out/plan.png").read_bytes().startswith(b"\x89PNG")


def test_plan_replaces_only_its_own_result(model):
    flags = "plan", "model", "--out", "out"
    assert [invoke(main, *flags).code for _ in range(2)] == [0, 0]
    invoke(main, *flags, "--dtype", "float16").assert_refused("--overwrite")
    assert invoke(main, *flags, "--dtype", "float16", "--overwrite").code == 0
    Path("out/plan.json").write_text("my notes")
    invoke(main, *flags, "--overwrite").assert_refused("has been edited")


def test_plan_takes_options(model):
    options = ["--single-value-block", "--override", "embedding=tensor", "--override", "*c_fc.w*=8"]
    rows = {row["name"]: row["blocks"] for row in planned("model", *options)["parameters"]}
    assert rows["transformer.h.*.attn.c_attn.weight"] == 2 * (2 + 2 + 1)
    assert rows["transformer.h.*.mlp.c_fc.weight"] == 2 * 64 // 8
    assert rows["transformer.wte.weight"] == 1


def test_plan_warns_of_guesses(tmp_path):
    AutoConfig.for_model("mamba", num_hidden_layers=2).save_pretrained(tmp_path)
    outcome = invoke(main, "plan", tmp_path)
    assert "the blocks of 2 parameters are guessed" in outcome.err
    assert "(guessed)" in outcome.out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_reads_the_same(model, encoding):
    expected, path = planned("model"), Path("model/config.json")
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert planned("model") == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{\n,", "line 2: this is not JSON"),
        ('{"model_type": "gpt2", "n_layer": 10000000000}', "the limit is 10,000"),
        ('{"model_type": "llava", "text_config": {"num_hidden_layers": 99999}}', "the limit is"),
        ("[]", "has no model_type"),
        ('{"model_type": "lama"}', "knows no model_type 'lama'"),
        ('{"model_type": "gpt2", "n_head": 7}', "divisible"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "gpt2", "architectures": ["Mine"]}', "no architecture 'Mine'"),
        (
            '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}',
            "--trust-remote-code",
        ),
    ],
)
def test_a_bad_configuration_gets_one_line(model, text, words):
    Path("model/config.json").write_text(text)
    invoke(main, "plan", "model", "--out", "out").assert_refused(words)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model", "--override", "tensor"], "KEY=RULE"),
        (["model", "--override", "lora=tensor"], "matches no parameter"),
        (["model", "--override", "qkv=5"], "do not divide"),
        (["model", "--out", "model/config.json"], "is a file"),
        (["."], "config.json"),
        (["./absent"], "absent"),
    ],
)
def test_a_bad_argument_gets_one_line(model, arguments, words):
    invoke(main, "plan", *arguments).assert_refused(words)


def test_the_demo_reports_its_own_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "RECIPE", Recipe(width=32, layers=1, steps=80, batch=4))
    random_state = torch.get_rng_state()
    outcome = invoke(main, "demo", "--out", tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    data = json.loads((tmp_path / "demo.json").read_text())["data"]
    adamw, mini = data["runs"]
    for run in (adamw, mini):
        assert run["curve"][-1][1] < run["curve"][0][1] - 0.5
        assert f"{run['loss']:.3f}" in outcome.out
    assert 0.5 < mini["state_bytes"] / adamw["state_bytes"] < 0.53
    assert f"{abs(mini['loss'] - adamw['loss']):.3f} nats" in data["conclusion"]
    assert (tmp_path / "demo.png").exists()


def test_the_readme_has_examples():
    assert len(EXAMPLES) == 2


@pytest.mark.parametrize(("code", "shown"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_readme_prints_what_it_shows(code, shown):
    assert_prints(code, shown)
