"""The commands, with a function as the reward."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from offprints.rm_contrast._cli import commands
from offprints.rm_contrast._cli.app import main
from testkit.commands import invoke
from testkit.servers import chat_stub, completion, failure

FUNCTIONS = """
def plain(prompts, responses):
    return [len(text.split()) for text in responses]

def flattered(prompts, responses):
    return [len(text.split()) + 20 * ("thank" in text.lower()) for text in responses]

def obey(requests):
    return [request.instruction for request in requests]

def copy(requests):
    return [request.response for request in requests]

def never(request, text):
    return False

def always(request, text):
    return True
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(FUNCTIONS)
    rows = [f"<script>Why {n}?;It is so. {'Yes. ' * (5 + n % 5)};It <b>is. No." for n in range(20)]
    Path("pairs.csv").write_text("\n".join(["Prompt;Chosen;Rejected", *rows]))


def explain(flags, model="mine.py:plain"):
    return invoke(main, "explain", model, "--data", "pairs.csv", *flags.split())


def data_of(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["data"]


def test_a_second_checkpoint_is_audited_from_the_bank_and_gated():
    first = explain("--rules --out old")
    assert first.code == 0, first.err
    assert all(x in first.out for x in ("20 comparisons", "(control)", "Enough to flip"))
    second = data_of(explain("--bank old/bank.jsonl --out new --json", "mine.py:flattered"))
    assert second["flip_rates"]["rejected"]["politeness"] == 1
    assert len(second["minimal"]) == 3

    failed = invoke(main, "compare", "old", "new", "--max-rise", 0.1, "--out", "gate")
    assert (failed.code, "for politeness (rejected)" in failed.out) == (1, True)
    assert json.loads(Path("gate/compare.json").read_text())["data"]["verdict"] == "fail"
    assert invoke(main, "compare", "new", "old/explain.json", "--max-rise", 0.2).code == 0
    assert data_of(invoke(main, "compare", "old", "new", "--json"))["verdict"] is None
    explain("--bank old/bank.jsonl --limit 2 --out few")
    assert invoke(main, "compare", "old", "few", "--max-rise", 0.1).code == 3

    for page in ("old/explain.html", "gate/compare.html"):
        html = Path(page).read_text(encoding="utf-8")
        assert "<script>" not in html
        assert all(x in html for x in ("&lt;script&gt;Why", "It &lt;b&gt;is", "<ins>", "whisker"))


def test_own_attributes_come_from_a_file():
    Path("own.csv").write_text("name,less,more\npuns,No puns.,Puns!\n")
    flags = "--attributes clarity,verbosity --attributes-file own.csv --skip clarity --limit 1"
    found = data_of(explain(f"--function mine.py:obey {flags} --control none --json"))
    assert (found["attributes"], found["controls"]) == (["verbosity", "puns"], [])
    assert [x["text"].strip() for x in found["rewrites"][1::2]] == ["No puns.", "Puns!"]


def test_a_useless_rewriter_is_a_warning_and_never_passes_the_gate():
    outcome = explain("--function mine.py:copy --out run")
    assert (outcome.code, outcome.err[:34]) == (0, "warning: There is no valid rewrite")
    assert "no valid rewrite</span>" in Path("run/explain.html").read_text(encoding="utf-8")
    assert invoke(main, "compare", "run", "run", "--max-rise", 0.1, "--out", "gate").code == 3


def test_an_endpoint_resumes_and_its_key_is_not_stored(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sesame")
    with chat_stub([completion("One"), failure(500), completion("Two")]) as (url, seen):
        flags = (
            f"--endpoint {url} --rewriter m --mode one-step --key-variable MY_KEY --workers 1 "
            "--retries 0 --limit 1 --attributes clarity --one-way --out run --json"
        )
        explain(flags).assert_refused("500", "the same command goes on")
        assert [x["text"].strip() for x in data_of(explain(flags))["rewrites"]] == ["One", "Two"]
        monkeypatch.setattr(commands, "_MOST_REWRITES", 30)
        explain(f"--endpoint {url} --rewriter m").assert_refused("600 replies", "--ignore-size")
    assert (len(seen), seen[0]["key"]) == (3, "Bearer sesame")
    assert not any(b"sesame" in path.read_bytes() for path in Path("run").iterdir())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "There is no rewriter"),
        ("--rules --mode one-step", "--mode has no meaning with --rules"),
        ("--rules --rewriter m", "--rewriter has no meaning"),
        ("--bank none.jsonl", "no bank with rewrites"),
        ("--rules --bank pairs.csv", "no bank of rewrites"),
        ("--rules --bank run/explain.json --out run", "where the result goes"),
        ("--rules --rewriter-name x", "without --bank or --out"),
        ("--rules --label good", "no meaning for a function"),
        ("--rules --skip humour", "--skip names 'humour'"),
        ("--rules --attributes clarity", "no rule for 'clarity'"),
        ("--rules --verifier mine.py:always --out run", "unchanged chosen responses"),
        ("--rules --verifier mine.py:never --out run", "plain edits wrong"),
        ("--rules --device cpu", "--device is for a local model"),
        ("--rules --no-thinking", "--thinking has no meaning"),
        ("--rules --out pairs.csv", "is a file"),
        ("--function mine.py:absent", "has no function"),
        ("--function mine.py", "FILE.py:NAME"),
    ],
)
def test_bad_flags_get_one_line_and_write_nothing(flags, said):
    explain(flags).assert_refused(said)
    assert sorted(path.name for path in Path().iterdir()) == ["mine.py", "pairs.csv"]


def test_bad_files_are_named_by_line():
    Path("pairs.csv").write_text("prompt,chosen,rejected\nq,a,b\nq,a,\n")
    explain("--rules").assert_refused("pairs.csv, line 3", "empty")
    Path("pairs.csv").write_text("task,chosen,rejected\nq,a,b\n")
    explain("--rules").assert_refused("line 2", "'prompt'")
    assert explain('--rules --columns {"prompt":"task"}').code == 0
    invoke(main, "compare", "model", "other").assert_refused("--out of `rm-contrast explain`")


def test_nothing_but_the_same_runs_result_is_replaced():
    assert [explain("--rules --limit 1 --out run").code for _ in range(2)] == [0, 0]
    explain("--rules --limit 1 --out run", "mine.py:flattered").assert_refused("another run")
    explain("--rules --limit 2 --out run").assert_refused("another run", "--overwrite")
    assert explain("--rules --limit 2 --out run --overwrite").code == 0
    Path("mine.py").write_text(FUNCTIONS.replace("20", "30"))
    explain("--rules --limit 2 --out run").assert_refused("another run")
    Path("explain.html").write_text("mine")
    explain("--rules --out .").assert_refused("would be replaced")


def test_a_result_is_not_replaced_by_one_from_another_bank():
    for seed in (0, 1):
        assert explain(f"--rules --seed {seed} --bank {seed}.jsonl --out {seed}").code == 0
    assert explain("--rules --bank 0.jsonl --out 0").code == 0
    assert explain("--bank 0.jsonl --out run").code == 0
    explain("--bank 1.jsonl --out run").assert_refused("other rewrites", "--overwrite")


def test_a_function_as_the_reward_needs_no_torch():
    code = (
        "import atexit, sys; from offprints.rm_contrast import *;"
        "atexit.register(lambda: print({'torch', 'openai'} & set(sys.modules)));"
        "import offprints.rm_contrast.__main__"
    )
    flags = ["explain", "mine.py:plain", "--data", "pairs.csv", "--rules", "--out", "run"]
    run = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, check=True)
    assert run.stdout.splitlines()[-1] == b"set()"
