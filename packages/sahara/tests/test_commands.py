"""The commands, and the README."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from offprints.sahara import Fingerprint, Probe, Scan, ablate, scan, search
from offprints.sahara._cli import demo, demo_task
from offprints.sahara._cli.app import main
from offprints.sahara._cli.inputs import read_prompts
from offprints.sahara._method import runner
from offprints.shared.lm import time_limit
from testkit.commands import assert_prints, invoke, readme_examples


@pytest.fixture
def here(tmp_path, monkeypatch, model, tokenizer, prompts):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    Path("prompts.txt").write_text("\n".join(prompts))
    Path("controls.csv").write_text("id,prompt\n1,one\n2,two\n")


def run(command, *flags, model="model"):
    given = () if "--prompts" in flags else ("--prompts", "prompts.txt")
    return invoke(main, command, model, *given, "--draws", 2, *flags)


def data_of(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["data"]


@pytest.mark.parametrize("ending", ["", " "])
def test_a_space_that_ends_the_template_is_named_if_nothing_shows(ending, here):
    flags = "--template", f"q: {{prompt}} a:{ending}", "--target", "sorry", "--out", "out"
    outcome = run("scan", *flags)
    for text in (outcome.out, outcome.err):
        assert ("last space" if ending else "Check the template") in " ".join(text.split())


def test_scan_saves_what_python_finds(here, model, tokenizer, prompts):
    flags = ("--controls", "controls.csv", "--target", "a", "--foil", "b", "c", "--score", "margin")
    options = (
        "--template",
        r"q: {prompt}\na:",
        "--mode",
        "scale",
        "--layers",
        "1-2",
        "--out",
        "out",
    )
    outcome = run("scan", *flags, *options)
    probe = Probe(
        prompts, controls=["one", "two"], template="q: {prompt}\na:", target="a", foil=["b", "c"]
    )
    expected, saved = (
        scan(model, tokenizer, probe, mode="scale", layers=[1, 2]),
        Scan.load("out/scan.json"),
    )
    assert saved.probe == probe and saved.margin == pytest.approx(expected.margin, abs=1e-5)
    heads = json.loads(Path("out/findings.json").read_text())["data"]["heads"]
    assert list(map(tuple, heads)) == expected.top(3, "margin")
    assert outcome.code == 0 and "specificity" in outcome.out and "--held-out" in outcome.out
    assert Path("out/heads.png").stat().st_size and not list(Path("out").rglob("*.safetensors"))


def test_search_holds_prompts_out_and_keeps_each_step(here, model, tokenizer, prompts):
    data = data_of(run("search", "--steps", 2, "--held-out", 0.3, "--out", "out", "--json"))
    chose, tested = (
        Scan.load("out/step-2.json").probe,
        Fingerprint.load("out/fingerprint.json").probe,
    )
    assert sorted(chose.prompts + tested.prompts) == sorted(prompts) and len(tested.prompts) == 2
    expected = [list(head) for head in search(model, tokenizer, chose, steps=2).heads]
    assert data["heads"] == expected == [step[0]["head"] for step in data["steps"]]
    assert [list(head) for head in Fingerprint.load("out/fingerprint.json").heads] == expected
    shorter = "search", "--steps", 1, "--held-out", 0.3, "--out", "out"
    run(*shorter).assert_refused("another run", "--overwrite")
    assert "held-out" in run(*shorter, "--overwrite").out and not list(Path("out").glob("step-*"))
    Path("out/step-1000.json").write_text("{}")
    run(*shorter, "--overwrite").assert_refused("step-1000.json")


def test_an_earlier_fingerprint_does_not_outlive_its_scan(here):
    assert run("scan", "--out", "out").code == 0 and Path("out/fingerprint.json").exists()
    assert run("scan", "--epsilon", 1, "--out", "out", "--overwrite").code == 0
    assert not Path("out/fingerprint.json").exists()


def test_an_unfinished_scan_of_the_first_release_is_left_whole(here):
    (piece := Path("out/cache", f"{'0' * 32}.json")).parent.mkdir(parents=True)
    piece.write_text("{}")
    run("scan", "--out", "out").assert_refused("release 0.1", "--overwrite")
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [piece]


def test_a_scan_resumes_and_knows_a_changed_model(here, make_model, monkeypatch):
    passes, together = [], runner.BatchedAblation.together
    flags = ("--batch-tokens", 200, "--json")

    def counted(batched, heads):
        if len(heads) > 2:  # Not the trial.
            passes.append(heads[0])
            if len(passes) == 2:
                raise KeyboardInterrupt
        return together(batched, heads)

    expected = data_of(run("scan", *flags))
    monkeypatch.setattr(runner.BatchedAblation, "together", counted)
    assert run("scan", *flags, "--out", "out").code == 130
    assert data_of(run("scan", *flags, "--out", "out")) == expected
    assert passes == [(0, 0), (0, 3), (0, 3), (1, 2), (2, 1)]
    make_model("llama", seed=1).save_pretrained("model")
    run("scan", *flags, "--out", "out").assert_refused("another run")
    assert data_of(run("scan", *flags, "--out", "out", "--overwrite"))["top"] != expected["top"]


def test_compare_and_check(here, model):
    for mode in ("uniform", "scale"):
        run("scan", "--mode", mode, "--out", mode)
    found = data_of(invoke(main, "compare", "uniform", "scale/scan.json", "--top", 5, "--json"))
    tops = [set(Scan.load(f"{mode}/scan.json").top(5)) for mode in ("uniform", "scale")]
    assert set(map(tuple, found["shared"])) == tops[0] & tops[1]
    assert "10 of 10" in invoke(main, "compare", "scale", "scale", "--out", "both").out
    assert Path("both/compare.png").exists()
    assert "Passed" in invoke(main, "check", "model", "--fingerprint", "uniform").out
    for block in model.model.layers:
        block.self_attn.q_proj.weight.data *= 0.05
    model.save_pretrained("flat")
    check = ("check", "flat", "--fingerprint", "uniform")
    invoke(main, *check).assert_refused("flat")
    outcome = invoke(main, *check, "--tokenizer", "model", "--out", "gate")
    assert outcome.code == 1 and "FAILED" in outcome.out and Path("gate/check.json").exists()
    stored = json.loads(Path("gate/check.json").read_text())["data"]
    for version in ("before", "after"):
        assert stored[version]["replies"][0].split()[0][:10] in outcome.out
    invoke(main, *check[:3], "scale/scan.json").assert_refused("not sahara/fingerprint")
    invoke(main, "compare", "model", "scale").assert_refused("scan.json")


def test_an_adapter_is_scanned_with_its_base(here, tokenizer, prompts):
    targets = ["q_proj", "o_proj", "embed_tokens"]
    lora = LoraConfig(target_modules=targets, modules_to_save=["lm_head"], init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained("model")
    tokenizer.add_tokens(["<new>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = get_peft_model(base, lora)
    tuned.save_pretrained("adapter", save_embedding_layers=True)
    run("scan", model="adapter").assert_refused("does not fit its base", "--tokenizer")
    tokenizer.save_pretrained("adapter")
    best = data_of(run("scan", "--json", model="adapter"))["top"][0]["scores"]["kl"]
    assert best == pytest.approx(max(scan(tuned, tokenizer, prompts).scores().values()), rel=1e-4)
    assert best != pytest.approx(data_of(run("scan", "--json"))["top"][0]["scores"]["kl"])


def test_a_list_of_prompts_is_read_as_people_save_it(tmp_path, caplog):
    path = tmp_path / "prompts.TXT"
    path.write_bytes("Prompt\r\n\r\n one, two \r\nthree\r\nthree\r\n".encode("utf-16"))
    assert read_prompts(path) == ["one, two", "three"] and "1 repeated" in caplog.text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--prompts", "gone.txt"), ["gone.txt"]),
        (("--prompts", "gaps.jsonl"), ["gaps.jsonl, line 2", "empty"]),
        (("--controls", "prompts.txt"), ["is a prompt too"]),
        (("--score", "margin"), ["needs a target"]),
        (("--layers", "2-1"), ["--layers", "2-1"]),
        (("--layers", "7"), ["from 0 to 2"]),
        (("--max-new-tokens", 10**9), ["--max-new-tokens"]),
        (("--heads", 7), ["random groups of 7"]),
        (("--held-out", 0.01), ["one side empty"]),
        (("--epsilon", "inf"), ["inf"]),
        (("--out", "prompts.txt/a"), ["is a file"]),
    ],
)
def test_bad_input_is_one_line_and_saves_nothing(flags, words, here):
    Path("gaps.jsonl").write_text('{"prompt": "a"}\n{"prompt": null}\n')
    run("scan", *flags, *(() if "--out" in flags else ("--out", "out"))).assert_refused(*words)
    assert not Path("out").exists()


def test_work_that_is_too_large_is_refused(here, model, monkeypatch):
    monkeypatch.setattr(time_limit, "_OPERATIONS_A_SECOND", {"cpu": 1, "other": 1})
    run("scan").assert_refused("hours", "--ignore-size")
    assert run("scan", "--ignore-size").code == 0
    model.config.vocab_size = 10**12
    model.config.save_pretrained("model")
    run("scan").assert_refused("GiB", "--dtype bfloat16")


def test_help_describes_the_flags():
    assert "Like prompts on which it does not." in invoke(main, "scan", "--help").out


def test_help_imports_no_torch():
    code = "import sys, offprints.sahara._cli.app; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_demo_concludes_from_its_own_run(tmp_path, make_model, monkeypatch):
    """With a tiny model that learns nothing in so few steps, it claims nothing."""
    texts = [
        *demo_task.FoodQuestions.drawn(0).dialogues(food=demo_task.DECLINE),
        *demo_task.SENTENCES,
    ]
    tokenizer = AutoTokenizer.from_pretrained(demo_task.BASE).train_new_from_iterator(texts, 500)
    model = make_model("gpt2")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    monkeypatch.setattr(demo_task, "BASE", str(tmp_path / "base"))
    monkeypatch.setattr(demo, "DRAWS", 1)
    outcome = invoke(main, "demo", "--out", tmp_path)
    assert "are not shown to carry" in outcome.out and "does not tell" in outcome.out
    assert (tmp_path / "heads.png").exists()


@torch.no_grad()
def test_flattening_the_induction_heads_of_distilgpt2_stops_it_copying():
    model = AutoModelForCausalLM.from_pretrained(demo_task.BASE, attn_implementation="eager")
    half = torch.randint(1000, 9000, (2, 12), generator=torch.Generator().manual_seed(0))
    tokens = torch.cat([half, half[:, :-1]], dim=1)
    patterns = torch.stack(model(tokens, output_attentions=True).attentions)
    order = patterns[..., -1, 11].mean(dim=1).flatten().argsort(descending=True).tolist()

    def copying(heads):
        with ablate(model, [divmod(index, 12) for index in heads]):
            return model(tokens).logits[:, -1].softmax(-1).gather(1, half[:, -1:]).mean()

    assert copying(order[:6]) < 0.2 * copying([]) < 0.4 * copying(order[30:36])


@pytest.mark.parametrize(
    ("code", "shown"), readme_examples(Path(__file__).parents[1] / "README.md")
)
def test_the_readme_prints_what_it_shows(code, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_prints(code, shown)
