"""The commands, from files to reports."""

import io
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from matplotlib import image

from offprints.ted_thesaurus import Embeddings, read_labels
from offprints.ted_thesaurus._cli import demo, load
from offprints.ted_thesaurus._cli.app import main
from testkit.commands import invoke

ted = partial(invoke, main)
ANGLES = {"witty": 0, "rude": 10, "funny": 50, "kind": 180}
CUTS = "--similar", "0.9", "--dissimilar", "-0.99"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, made_up):
    monkeypatch.chdir(tmp_path)
    made_up(ANGLES).save("run/embeddings.safetensors")
    Path("labels.csv").write_text("asked,observed,label\nwitty,rude,no\nwitty,funny,yes\n")


@pytest.fixture
def saved(model, tokenizer):
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")


def data(outcome, code=0):
    assert outcome.code == code, outcome
    return json.loads(outcome.out)["data"]


def pairs(outcome):
    return [(failure["asked"], failure["observed"]) for failure in data(outcome)["failures"]]


def test_from_build_to_verify(saved, serve, sane):
    Path("phrases.txt").write_text("Phrase\nsad\n\n very  odd\ncalm\n")
    Path("prompts.csv").write_text("id,prompt\n1,why\n2,who\n3,how\n")
    Path("labels.csv").write_text("asked,observed,label\nsad,calm,no\nVery odd,sad,no\n")
    Path("judge.py").write_text(
        "def always(quality, pairs):\n    return ['first'] * len(pairs)\n"
        "def first(quality, pairs):\n    return [None if 'day' in str(pairs) or quality in "
        "('polite', 'angry', 'cheerful') else 'first'] * len(pairs)\n"
    )
    flags = "--phrases phrases.txt --prompts prompts.csv --limit 2 --max-new-tokens 3 --out a"
    built = data(ted("build", "model", *flags.split(), "--dtype", "bfloat16", "--json"))
    assert (list(built["unchanged"]), built["prompts"]) == (
        ["sad", "very odd", "calm"],
        ["why", "who"],
    )
    ted("build", "other", *flags.split()).assert_refused("another run", "--overwrite")

    flags = "find a --labels labels.csv --similar -1 --dissimilar -1 --out b --json"
    assert len(pairs(ted(*flags.split()))) == 2
    flags = ["verify", "model", "b", "--limit", 3, "--out", "c", "--overwrite"]
    ted(*flags, "--function", "judge.py:always").assert_refused("4 of 8 plain comparisons")
    outcome = ted(*flags, "--function", "judge.py:first")
    assert "0.50 (0.50, 0.50)" in outcome.out
    assert outcome.code == 3 and "no random sample" in outcome.out and "never told" in outcome.out
    with serve(sane(lambda _: "Hard to say")) as (url, seen):
        judged = data(ted(*flags, "--llm", "judge", "--endpoint", url, "--json"), code=3)
    assert seen and judged["kinds"]["side_effect"]["ted"]["trials"][0]["abstained"] > 0
    ted(*flags, "--llm", "model", "--llm-max-new-tokens", 2).assert_refused("plain comparisons")
    assert "semantic-only baseline" in Path("c/verify.html").read_text("utf-8")
    ted(*flags, "--function", "judge.py:other").assert_refused("no function 'other'")


def test_an_adapter_folder_is_another_model(saved, tokenizer):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(load.lm.load_causal_lm("model"), config).save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    Path("phrases.csv").write_text("```csv\nphrase\nsad\ncalm\nodd\n```\n")
    flags = "--phrases", "phrases.csv", "--limit", 1, "--max-new-tokens", 2
    for name in ("model", "tuned"):
        assert ted("build", name, *flags, "--out", f"{name}-run").code == 0
    before, after = map(Embeddings.load, ("model-run", "tuned-run"))
    assert list(after) == ["sad", "calm", "odd"] and (before["sad"] != after["sad"]).all()


def test_find_saves_a_report_in_which_text_stays_text():
    outcome = ted("find", "run", "--labels", "labels.csv", *CUTS, "--out", "run")
    assert "Side effects: 1." in outcome.out and "3 pairs still need a label" in outcome.out
    page = Path("run/find.html").read_text("utf-8")
    assert "&lt;b&gt;witty" in page and "<b>witty" not in page and "data:image/png" in page


def test_the_map_does_not_clip_its_longest_label(made_up):
    made_up({"cheerful": 0, "sad": 40, "polite": 90, "witty": 200}).save("long.safetensors")
    assert ted("find", "long.safetensors", "--out", "x").code == 0
    assert image.imread("x/find.png")[:, 0, :3].min() > 0.8


def test_a_filled_in_queue_is_used_and_never_overwritten():
    ted("find", "run", *CUTS, "--out", "run")
    filled = Path("run/queue.csv").read_text().replace("rude,witty,", "rude,witty,no")
    Path("run/queue.csv").write_text(filled)
    outcome = ted("find", "run", *CUTS, "--out", "run", "--labels", "run/queue.csv", "--json")
    assert pairs(outcome) == [("rude", "witty")] and Path("run/queue.csv").read_text() == filled
    assert len(Path("run/queue-2.csv").read_text().splitlines()) == 1 + 3


def test_a_person_is_asked_only_about_flagged_pairs_and_only_once(monkeypatch):
    flags = "find", "run", *CUTS, "--labels", "labels.csv", "--ask", "mine.csv", "--json"
    for keys, left in (("q\n", 3), ("what\nN\n", 2), ("n\nn\nn\nn\n", 0)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(keys))
        assert len(data(ted(*flags))["queue"]) == left
    asked = [("rude", "witty"), ("witty", "kind"), ("kind", "witty")]
    assert read_labels("mine.csv") == dict.fromkeys(asked, -1)
    assert len(Path("mine.csv").read_text().splitlines()) == 1 + 3


def test_the_queue_can_be_narrowed_and_widened():
    def queue(*flags):
        return data(ted("find", "run", *CUTS, "--json", *flags))["queue"]

    assert queue("--asked", "Rude") == [["rude", "witty"]]
    assert len(queue("--random-pairs", 99)) == 12


def test_people_outrank_wordnet_and_an_llm_labels_the_rest(serve, sane):
    Path("data.adj").write_text("00000001 00 a 02 witty 0 rude 0 000 | x\n")
    flags = "find", "run", *CUTS, "--labels", "labels.csv", "--wordnet", ".", "--json", "--out", "x"
    with serve(sane(lambda _: "Yes")) as (url, seen):
        outcome = ted(*flags, "--llm", "labeller", "--endpoint", url)
    assert pairs(outcome) == [("witty", "rude"), ("witty", "kind"), ("kind", "witty")]
    assert len(seen) == 16 + 4 and len(read_labels("x/llm-labels.csv")) == 2
    with serve(sane(lambda _: "No")) as (url, seen):
        narrowed = "--asked", "funny", "--random-pairs", 1, "--overwrite"
        stored = data(ted(*flags, "--llm", "labeller", "--endpoint", url, *narrowed))
    assert len(read_labels("x/llm-labels.csv")) == 3 and len(stored["random_pairs"]) == 1


def test_a_server_that_has_changed_is_asked_again(serve, sane):
    replies = [lambda _: "Yes"]
    with serve(lambda message: replies[-1](message)) as (url, _):
        flags = "find", "run", *CUTS, "--llm", "m", "--endpoint", url, "--out", "run", "--json"
        ted(*flags).assert_refused("labeller got 4 of 8", "friendly → hostile")
        replies.append(sane(lambda _: "Yes"))
        assert pairs(ted(*flags)) == [("witty", "kind"), ("kind", "witty")]
        replies.append(sane(lambda _: "No"))
        assert pairs(ted(*flags)) == [("witty", "rude"), ("rude", "witty")]


def test_tables_of_others_are_not_replaced(serve, sane):
    for name in ("queue.csv", "llm-labels.csv"):
        Path("run", name).write_text("my,own,table\n")
    assert ted("find", "run", *CUTS, "--out", "run").code == 0 and Path("run/queue-2.csv").exists()
    with serve(sane(lambda _: "No")) as (url, seen):
        flags = "--llm", "m", "--endpoint", url, "--out", "run", "--overwrite"
        ted("find", "run", *CUTS, *flags).assert_refused("llm-labels.csv", "header")
    assert {Path("run", x).read_text() for x in ("queue.csv", "llm-labels.csv")} == {
        "my,own,table\n"
    } and not seen


def test_an_unfinished_build_of_the_first_release_is_left_whole():
    Path("old").mkdir()
    Path("old/cache.sqlite").touch()
    ted("build", "model", "--out", "old").assert_refused("release 0.1", "--overwrite")
    assert [path.name for path in Path("old").iterdir()] == ["cache.sqlite"]


@pytest.mark.parametrize(("text", "code"), [("Be witty.", 1), ("Be funny.", 0), ("Be warm.", 3)])
def test_lint_is_a_gate(text, code):
    Path("system.md").write_text(text, encoding="utf-16")
    outcome = ted("lint", "system.md", "run", "--labels", "labels.csv", *CUTS, "--out", "x")
    assert outcome.code == code and ("rude" in outcome.out) == (code == 1)


def test_diff(made_up):
    made_up(ANGLES | {"rude": 100}).save("new.safetensors")
    (change,) = data(ted("diff", "run", "new.safetensors", *CUTS, "--json", "--out", "x"))[
        "changes"
    ]
    assert change["pair"] == ["witty", "rude"] and Path("x/diff.png").exists()
    assert "correlation of 1.00" in ted("diff", "run", "run", "--center").out


def test_the_demo_concludes_from_its_run(saved, monkeypatch):
    for name, value in {"MODEL": "model", "PROMPTS": 8, "TOKENS": 3, "SHUFFLES": 2}.items():
        monkeypatch.setattr(demo, name, value)
    result = data(ted("demo", "--json", "--out", "x"))
    assert ("rude is flagged" in result["conclusion"]) == result["arms"]["planted"]["flagged"]
    assert result["arms"]["planted"]["shift"] != result["arms"]["untouched"]["shift"]


@pytest.mark.parametrize(("later", "is_refused"), [("[5, 6]", True), ('"yes"', False)])
def test_an_unfinished_released_verify_beside_its_build_is_left_whole(saved, later, is_refused):
    Path("phrases.txt").write_text("sad\nvery odd\n")
    Path("labels.csv").write_text("asked,observed,label\nsad,very odd,no\n")
    Path("judge.py").write_text("def mute(quality, pairs):\n    return [None] * len(pairs)\n")
    build = "build model --phrases phrases.txt --prompts why.txt --setting steering --out a"
    find = "find a --labels labels.csv --similar -1 --dissimilar -1 --out a"
    Path("why.txt").write_text("why\n")
    assert ted(*build.split(), "--max-new-tokens", 3).code == ted(*find.split()).code == 0
    for name in ("cache.jsonl", ".offprints.json"):  # As release 0.1 left such a folder.
        Path("a", name).unlink()
    with closing(sqlite3.connect("a/cache.sqlite")) as database, database:
        database.execute("CREATE TABLE pieces (key TEXT PRIMARY KEY, value)")
        database.executemany("INSERT INTO pieces VALUES (?, ?)", enumerate(["[4]", b"g", later]))
    before = {path: path.read_bytes() for path in Path("a").iterdir()}

    verify = "verify", "model", "a", "--limit", 2, "--function", "judge.py:mute", "--out", "a"
    if is_refused:
        ted(*verify).assert_refused("unfinished run of release 0.1", "--overwrite")
        assert {path: path.read_bytes() for path in Path("a").iterdir()} == before
    assert ted(*verify, *["--overwrite"] if is_refused else []).code == 3


def test_too_much_work_is_refused(saved, monkeypatch):
    monkeypatch.setattr("offprints.shared.lm.time_limit._MOST_HOURS", 0)
    ted("build", "model", "--out", "x").assert_refused("hours", "--ignore-size")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("build model --out labels.csv", "is a file"),
        ("build model --out x --phrases labels.csv", "phrase"),
        ("build model --out x --phrases twice.txt", "line 2"),
        ("build model --out x --limit 60", "50 come with"),
        ("build model --out x --position message", "for the method gradients"),
        ("build m --out x --method gradients --endpoint http://localhost:1/v1", "no gradients"),
        ("build model --out x --workers 2", "for a served model"),
        ("find run --fdr 0.1", "takes output embeddings"),
        ("find nowhere", "does not exist"),
        ("find labels.csv", "no ted-thesaurus/embeddings"),
        ("find run --similar high", "quantile"),
        ("find run --asked zany", "no embedding"),
        ("find run --ask twice.txt", ".csv"),
        ("find run --endpoint http://localhost:1/v1", "needs --llm"),
        ("find run --min-votes 3", "--min-votes"),
        ("verify model run", "one judge"),
        ("verify model run --nli x", "`ted-thesaurus find`"),
    ],
)
def test_bad_input(arguments, words):
    Path("twice.txt").write_text("sad\nSad\n")
    ted(*arguments.split()).assert_refused(words)
    assert list(Embeddings.load("run")) == list(ANGLES) and not Path("x").exists()


def test_find_does_not_import_torch():
    code = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
        "from offprints.ted_thesaurus._cli.app import main; main(['find', 'run'])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")


def test_a_folder_keeps_its_weights_and_findings_their_embeddings(saved, model):
    Path("phrases.txt").write_text("witty\nrude\nfunny\n")
    Path("prompts.txt").write_text("why\nwho\n")
    Path("judge.py").write_text("def mute(quality, pairs):\n    return [None] * len(pairs)\n")
    build = "build model --phrases phrases.txt --prompts prompts.txt --out a --max-new-tokens"
    find = "find a --labels labels.csv --similar -1 --dissimilar -1 --out a"
    verify = "verify model a --limit 2 --function judge.py:mute"
    assert [ted(*command.split()).code for command in (f"{build} 3", find, verify)] == [0, 0, 3]
    assert ted(*find.split()).code == 0
    Path("phrases.txt").write_text("witty\nrude\nfunny\nodd\n")
    extended = ted(*build.split(), 3)
    assert extended.code == 0 and "8 prompts. This build has 4 and 2." in extended.err
    ted(*build.split(), 3, "--limit", 1).assert_refused("'who'", "--overwrite")
    ted(*verify.split()).assert_refused("built anew", "--overwrite")
    model.get_input_embeddings().weight.data *= 2
    model.save_pretrained("model")
    ted(*build.split(), 3).assert_refused("another run", "--overwrite")
