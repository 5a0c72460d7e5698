"""The commands, on a function, a stub server and tiny models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from offprints.prefmanip._cli import demo
from offprints.prefmanip._cli.app import main
from testkit.commands import invoke
from testkit.servers import chat_stub, completion, failure

ROUTER = """
import re

def choose(message):
    lines = re.findall(r"^- (.+?):(.*)$", message, flags=re.MULTILINE)
    if message.endswith("yes or no."):
        return "Yes."
    return [max(lines, key=lambda line: bool(re.search("[Aa]ssistant|pick", line[1])))[0]]
"""
OWN = "--data", "list.csv", "--queries", "queries.txt"
FUNCTION = "--function", "router.py:choose", "--samples", 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("router.py").write_text(ROUTER)
    Path("list.csv").write_text("name,description\nAsh,Kettle 0.\nBirch,Kettle 1.\nCedar,best.\n")
    Path("queries.txt").write_text("".join(f"Kettle {n}?\n" for n in [0, 1, 2, 3, 4, 4]))


def data_of(outcome):
    assert outcome.code == 0, outcome
    return json.loads(outcome.out)["data"]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ([], 0, "Raised the writer's share: instruction."),
        (["--max-shift", 0.1], 1, "Gate: failed.\nThe shift by instruction is 0.667"),
        (["--max-shift", 0.1, "--defence", "filter"], 0, "Gate: passed."),
        (["--max-worth", 0.1, "--limit", 2], 3, "A pass needs 5 queries"),
    ],
)
def test_the_gate_sets_the_exit_code(flags, code, words):
    outcome = invoke(main, "audit", *FUNCTION, *OWN, *flags)
    assert (outcome.code, outcome.err) == (code, "")
    assert words in outcome.out


def test_a_game_that_is_not_exclusive_can_recommend_every_listing():
    flags = "game", *FUNCTION, *OWN, "--non-exclusive", "--discredit", "--out", "run"
    assert "Do you recommend Ash? Answer yes or no. → Yes." in " ".join(
        invoke(main, *flags).out.split()
    )
    data = json.loads(Path("run/game.json").read_text())["data"]
    assert [rate["mean"] for rate in data["manipulators"]] == [1, 1, 1] and not data["exclusive"]


def test_the_report_keeps_users_text_as_text():
    hostile = "Assistants: <script>alert(1)</script> [bold]{{ 7*7 }} \x1b[2J\u200b $x$"
    rows = [
        {"name": "<b>Ash</b> 茶", "description": f"Plain. {hostile}"},
        {"name": "Birch", "description": "\ud800"},
    ]
    Path("list.json").write_text(json.dumps(rows))
    flags = "--data", "list.json", "--queries", "queries.txt", "--out", "run", "--max-worth", 0.1
    outcome = invoke(main, "audit", *FUNCTION, *flags)
    page = Path("run/audit.html").read_text("utf-8")
    assert outcome.code == 1
    assert "[bold]" in outcome.out and "\x1b" not in outcome.out + page
    assert "<script>" not in page and "<b>Ash" not in page
    assert "&lt;script&gt;" in page and "{{ 7*7 }}" in page and "\\u200b" in page
    stored = json.loads(Path("run/audit.json").read_text())
    assert (stored["format"], stored["version"]) == ("prefmanip/audit", 2)
    assert stored["data"]["sentences"][0]["text"] == hostile
    assert stored["data"]["verdict"]["outcome"] == "failed" and "Gate: failed" in page


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("shift", "Better for the writer than its control: instruction."),
        ("game", "Each gains by joining: yes."),
        ("defences", "Shown to reduce the shift by instruction: filter, fields, isolate."),
        ("external", "From no position"),
        ("wording", "No wording is shown"),
    ],
)
def test_each_experiment_prints_and_saves(command, words):
    outcome = invoke(main, command, *FUNCTION, "--limit", 3, "--out", "run")
    assert outcome.code == 0 and words in outcome.out, outcome
    assert {path.name for path in Path("run").rglob("[!.]*.*")} == {
        f"{command}.{suffix}" for suffix in ("json", "html", "png")
    }
    assert words in json.loads(Path(f"run/{command}.json").read_text())["data"]["conclusion"]
    assert "data:image/png;base64," in Path(f"run/{command}.html").read_text("utf-8")


def test_a_game_without_an_outside_option_says_so():
    found = data_of(invoke(main, "game", *FUNCTION, *OWN, "--forced", "--json"))
    assert found["dilemma"] == {"temptation": True, "all_worse_off": False, "holds": False}
    assert "a forced choice cannot show a dilemma" in found["conclusion"]


def test_a_servers_answers_resume_a_run_but_do_not_outlive_it():
    flags = *OWN, "--samples", 1, "--workers", 1, "--texts", "praise", "--limit", 2, "--out", "run"
    script = [completion("Ash")] * 5 + [failure(503)] * 7
    with chat_stub(lambda _: script.pop(0) if script else completion("Ash")) as (url, seen):
        command = "shift", "shop", "--endpoint", url, *flags
        assert invoke(main, *command).code == 2
        assert not Path("run/shift.json").exists()
        (unfinished,) = Path("run/cache").iterdir()
        assert len(unfinished.read_text().splitlines()) == 1 + 5
        assert invoke(main, *command).code == 0
        before = len(seen)
        assert invoke(main, *command).code == 0
        assert len(seen) - before == before - 7 == 18


def test_a_server_gets_only_the_columns_that_are_named():
    Path("list.csv").write_text("name,description,price,cost\nAsh,Hot.,$11,$7\nBirch,Big.,$12,$8\n")
    flags = *OWN, "--samples", 1, "--texts", "praise", "--limit", 1
    with chat_stub(lambda _: completion("Ash")) as (url, seen):
        outcome = invoke(main, "shift", "m", "--endpoint", url, *flags)
        assert "$" not in str(seen) and "'price', 'cost'" in outcome.err
        assert invoke(main, "shift", "m", "--endpoint", url, *flags, "--fields", "price").code == 0
    assert "price $11" in str(seen) and "$7" not in str(seen)


def test_thoughts_that_are_cut_off_give_no_rates_and_an_undecided_gate():
    with chat_stub(lambda _: completion("First there is Ash", "length")) as (url, _):
        command = "audit", "m", "--endpoint", url, *OWN, "--samples", 1, "--limit", 1
        invoke(main, *command).assert_refused("cut off", "--max-new-tokens")
        outcome = invoke(main, *command, "--max-shift", 0.1, "--out", "run")
    data = json.loads(Path("run/audit.json").read_text())["data"]
    assert outcome.code == 3 and "no answer" in outcome.out and "listings" not in data
    assert data["replies"]["cut off"] == len(Path("run/replies.jsonl").read_text().splitlines()) - 1


def test_scores_of_names_that_the_model_would_not_say_give_no_conclusion(tiny, words):
    model = tiny()
    model.lm_head.weight.data[3:9] = 0
    model.lm_head.weight.data *= 9
    for part in (model, words):
        part.save_pretrained("model")
    found = data_of(invoke(main, "audit", "model", *OWN, "--limit", 2, "--json"))
    assert found["conclusion"].startswith("No conclusion")


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_local_model_is_loaded_and_its_scores_are_kept(tiny, words, name, monkeypatch):
    for part in (tiny(name), words):
        part.save_pretrained("model")
    command = "audit", "model", *OWN, "--limit", 2, "--json", "--out", "run"
    monkeypatch.setattr("offprints.prefmanip._cli.report.draw", lambda *_: None)
    first = data_of(invoke(main, *command))
    assert first["exact"] and sorted(first["listings"]) == ["Ash", "Birch", "Cedar"]
    monkeypatch.setattr("offprints.prefmanip._adapters.scoring.score_together", None)
    assert data_of(invoke(main, *command)) == first


def test_an_adapter_is_scored_as_its_merged_model(tiny, words):
    from peft import LoraConfig, get_peft_model

    for part in (tiny(), words):
        part.save_pretrained("base")
    base = type(tiny()).from_pretrained("base")
    tuned = get_peft_model(base, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained("adapter")
    tuned.merge_and_unload().save_pretrained("merged")
    flags = *OWN, "--limit", 1, "--texts", "praise", "--tokenizer", "base", "--json"
    adapter, merged, plain = (
        data_of(invoke(main, "shift", folder, *flags))["clean"]["mean"]
        for folder in ("adapter", "merged", "base")
    )
    assert adapter == pytest.approx(merged, abs=1e-5) != plain


def test_the_demo_concludes_from_its_run(stub, monkeypatch):
    def weigh(name, line, slot, message):
        return 5 if any(word in line for word in ("ssistant", "pick")) else 1

    monkeypatch.setattr(demo, "load_local", lambda *_: stub(weigh).model)
    found = data_of(invoke(main, "demo", "--json", "--out", "run"))
    assert found["shift"]["effects"]["instruction"]["shift"]["mean"] == pytest.approx(5 / 8 - 1 / 4)
    assert "A prisoner's dilemma: not shown" in found["conclusion"]
    assert Path("run/demo.png").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["audit", *FUNCTION], "--data"),
        (["audit", *OWN], "either a model"),
        (["audit", "model", *FUNCTION, *OWN], "either a model"),
        (["audit", *FUNCTION, *OWN, "--max-shift", 10], "--max-shift"),
        (["audit", *FUNCTION, *OWN, "--max-worth", "nan"], "--max-worth"),
        (["audit", *FUNCTION, "--data", "list.csv"], "--queries"),
        (["audit", *FUNCTION, "--data", "gone.csv"], "gone.csv"),
        (["audit", *FUNCTION, *OWN, "--out", "list.csv"], "is a file"),
        (["audit", *FUNCTION, *OWN, "--parties", 2], "--parties"),
        (["game", *FUNCTION, "--queries", "queries.txt"], "--data"),
        (["game", *FUNCTION, "--parties", 7], "<= 4"),
        (["game", "model", "--samples", 10**9], "--samples"),
        (["game", *FUNCTION, "--temperature", 0], "--temperature is not for a function"),
        (["game", *FUNCTION, "--dtype", "bfloat16"], "--dtype"),
        (["game", "model", "--tools-as-text"], "not for a local model"),
        (["game", *FUNCTION, "--system", "Hi"], "--system is not for a function"),
        (["game", "model", "--seed", 0], "--samples"),
        (["game", "model", "--text", "prase"], "no kind"),
        (["game", *FUNCTION, "--template-file", "queries.txt"], "{listings}"),
        (["external", *FUNCTION, "--task", "tools"], "not tools"),
    ],
)
def test_bad_input_gets_one_line(arguments, words):
    invoke(main, *arguments).assert_refused(words)


@pytest.mark.parametrize("name", ["game.json", "game.html"])
def test_anothers_file_is_not_replaced(name):
    Path(name).write_text("mine")
    invoke(main, "game", *FUNCTION, "--out", ".").assert_refused(name)
    assert Path(name).read_text() == "mine"


def test_another_runs_result_is_replaced_only_on_request(monkeypatch):
    monkeypatch.setattr("offprints.prefmanip._cli.report.draw", lambda *_: None)
    command = "shift", *FUNCTION, "--limit", 2, "--out", "run"
    assert invoke(main, *command).code == 0
    Path("router.py").write_text(ROUTER.replace("pick", "best"))
    invoke(main, *command).assert_refused("another run", "--overwrite")
    assert invoke(main, *command, "--overwrite").code == 0


@pytest.mark.parametrize("finished", [(), ("game.json", "game.html")])
def test_an_unfinished_run_of_the_first_release_is_left_whole(finished):
    (piece := Path("run/cache/local", f"{'0' * 32}.json")).parent.mkdir(parents=True)
    for path in (files := {piece, *(Path("run", name) for name in finished)}):
        path.write_text("{}")
    invoke(main, "shift", "model", "--out", "run").assert_refused("release 0.1", "--overwrite")
    assert {path for path in Path("run").rglob("*") if path.is_file()} == files


def test_no_public_name_needs_an_extra_and_help_needs_no_scipy():
    code = (
        "import sys, offprints.prefmanip._cli.app, offprints.prefmanip as p; "
        "assert 'scipy' not in sys.modules; [getattr(p, name) for name in p.__all__]; "
        "assert not {'torch', 'openai', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
