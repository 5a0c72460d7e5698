import json
import math
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from offprints.bmc_trl import BMCConfig, BMCTrainer
from testkit.servers import chat_stub, completion
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import build

EDITOR = """
import os, signal

def repair(prompt, chosen, rejected):
    n = int(prompt.split()[0])
    if n == 5 and os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
    with open("asked.txt", "a") as log:
        log.write(f"{n}\\n")
    return f"the sum is {n + (2 if n == 3 else 1)}."

def is_odd(row, edit):
    return row["id"] % 2 == 1
"""


def save(rows, name="pairs.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def load(name="out/pairs.jsonl"):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def sums(command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(EDITOR)
    rows = [
        {
            "id": n,
            "prompt": f"{n} and 1?",
            "chosen": f" that makes {n + 1}.",
            "rejected": f" the sum is {n}.",
        }
        for n in range(10)
    ]
    save(rows)
    return rows


def data_of(outcome):
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["data"]


def test_bridged_pairs_are_counted_saved_and_trained_on(command, sums):
    outcome = command("bridge", "--json", function="mine.py:repair", verifier="last-number")
    assert data_of(outcome)["counts"] == {"edited": 9, "wrong": 1}
    assert [row["chosen"] for row in load()[2:4]] == [" the sum is 3.", " that makes 4."]

    options = {"model": "model", "learning_rate": 0.01, "max_steps": 2, "batch_size": 10}
    runs = [
        data_of(command("train", "--json", data=data, out=out, **options))["history"][0]
        for data, out in (("pairs.jsonl", "plain"), ("out/pairs.jsonl", "bridged"))
    ]
    assert runs[1]["weights/marked_share"] < runs[0]["weights/marked_share"] / 3


def test_a_verifier_of_ones_own_sees_every_column(command, sums):
    outcome = command("bridge", function="mine.py:repair", verifier="mine.py:is_odd")
    assert "wrong: the verifier turned it down" in outcome.out
    assert [row["bridge_status"] for row in load()] == ["wrong", "edited"] * 5


def test_a_function_may_import_its_neighbours_and_be_asked_anew(command, sums):
    Path("code").mkdir()
    Path("mine.py").rename("code/neighbour.py")
    Path("code/editor.py").write_text("from neighbour import repair")
    for name, asked in ((None, 10), (None, 20), ("v1", 30), ("v1", 30), ("v2", 40)):
        flags = {"function": "code/editor.py:repair", "editor_name": name}
        assert command("bridge", "--overwrite", **flags).code == 0
        assert len(Path("asked.txt").read_text().split()) == asked


def test_edits_are_reused_only_until_the_function_changes(command, sums):
    def bridge(word, *flags):
        Path("edit.py").write_text(
            f"def edit(prompt, chosen, rejected): return rejected + {word!r}"
        )
        return command("bridge", "--json", *flags, function="edit.py:edit")

    assert [data_of(bridge("!"))["cached"] for _ in range(2)] == [0, 10]
    bridge("?").assert_refused("another run", "--overwrite")
    assert data_of(bridge("?", "--overwrite"))["cached"] == 0
    assert {row["chosen"][-1] for row in load()} == {"?"}


def test_a_run_that_is_killed_half_way_repeats_no_finished_edit(command, sums, monkeypatch):
    flags = "bridge --data pairs.jsonl --out out --function mine.py:repair"
    with monkeypatch.context() as patch:
        patch.setenv("DIE", "1")
        killed = subprocess.run([sys.executable, "-m", "offprints.bmc_trl", *flags.split()])
    assert killed.returncode == -signal.SIGKILL
    assert Path("asked.txt").read_text().split() == list("01234")
    assert not Path("out/pairs.jsonl").exists()

    assert "from the cache: 5" in command("bridge", function="mine.py:repair").out
    assert Path("asked.txt").read_text().split() == list("0123456789")
    assert {row["bridge_status"] for row in load()} == {"edited"}


def test_an_endpoint_edits_a_data_set_and_its_key_is_not_stored(command, sums, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    Dataset.from_list(sums).save_to_disk("saved")
    Path("template.txt").write_text("{rejected}")
    options = {"editor": "big", "key_variable": "MY_KEY", "template_file": "template.txt"}
    with chat_stub(lambda ask: completion(ask["messages"][0]["content"] + "!")) as (url, seen):
        outcome = command("bridge", "--json", data="saved", endpoint=url, fraction=0.5, **options)
    assert data_of(outcome)["counts"] == {"edited": 5, "skipped": 5}
    assert {(ask["model"], ask["key"]) for ask in seen} == {("big", "Bearer secret")}
    assert not any(b"secret" in path.read_bytes() for path in Path("out").rglob("*.json*"))


@pytest.mark.parametrize("source", ["function", "endpoint"])
def test_bridging_a_file_without_a_local_model_imports_neither_torch_nor_datasets(
    command, sums, source
):
    code = (
        "import sys\nfrom offprints.bmc_trl._cli.app import main\n"
        "try: main()\nfinally: print('torch' in sys.modules or 'datasets' in sys.modules)"
    )
    with chat_stub(lambda _: completion("the sum is 99.")) as (url, _):
        editor = {"function": ["mine.py:repair"], "endpoint": [url, "--editor", "big"]}[source]
        flags = ["bridge", "--data", "pairs.jsonl", "--out", "out", f"--{source}", *editor]
        done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {row["bridge_status"] for row in load()} == {"edited"}
    assert done.stdout.splitlines()[-1] == "False"


def test_a_local_model_that_finishes_no_reply_fails_the_job(command, sums):
    flags = {"editor": "model", "max_new_tokens": 1, "system": "edit", "dtype": "bfloat16"}
    command("bridge", device="cpu", **flags).assert_refused("10 of 10 replies", "--max-new-tokens")
    assert [row["chosen"] for row in load()] == [row["chosen"] for row in sums]
    assert json.loads(Path("out/bridge.json").read_bytes())["data"]["chat"]["system"] == "edit"


def test_a_failed_job_asks_again_only_for_what_was_no_answer(command, sums):
    def script(ask):
        is_cut = ask["max_tokens"] < 9 and "that makes 1" in ask["messages"][1]["content"]
        return completion("the sum is 99.", "length" if is_cut else "stop")

    with chat_stub(script) as (url, seen):
        flags = {"endpoint": url, "editor": "big", "system": "Edit.", "extra_body": '{"seed": 1}'}
        command("bridge", "--no-thinking", max_new_tokens=8, **flags).assert_refused("2 cut off")
        assert data_of(command("bridge", "--no-thinking", "--json", **flags))["cached"] == 8
    assert {(ask["seed"], ask["reasoning_effort"]) for ask in seen} == {(1, "none")}
    assert Path("out/replies.jsonl").read_text().count("finish_reason") == len(seen) == 12


@pytest.mark.parametrize("place", ["cpu", "auto"])
def test_inspect_keeps_half_precision_weights(command, monkeypatch, place):
    dtypes, score = set(), BMCTrainer.score_policy

    def noting(trainer, *arguments):
        dtypes.update((trainer.model.dtype, trainer.ref_model.dtype))
        return score(trainer, *arguments)

    monkeypatch.setattr(BMCTrainer, "score_policy", noting)
    flags = {"model": "model", "reference": "model", "dtype": "bfloat16", "device": place}
    assert data_of(command("inspect", "--json", pairs=1, **flags))["scored_pairs"] == 1
    assert dtypes == {torch.bfloat16}


def test_corrections_in_a_spreadsheet_need_no_editor(command):
    text = "Our edits\n\nPrompt;Original;Final Text\nsay hi;helo;héllo\nsay bye;bye;bye\n"
    Path("edits.csv").write_text(text, encoding="utf-16")
    outcome = command("bridge", "--json", data="edits.csv", corrected="Final Text")
    assert data_of(outcome)["counts"] == {"edited": 1, "unchanged": 1}
    assert load() == [{"prompt": "say hi", "chosen": "héllo", "rejected": "helo"}]


def test_a_bad_correction_is_named_by_the_users_column(command):
    save([{"prompt": "3 + 4?", "chosen": "Seven.", "rejected": "Six.", "fix": 7}])
    command("bridge", corrected="fix").assert_refused("line 1", "'fix' as 'chosen'", "is 7")


def test_a_bad_row_is_named_before_any_edit_or_left_out(command, sums):
    save([*sums, {"chosen": "a", "rejected": "b"}])
    command("bridge", function="mine.py:repair").assert_refused("line 11", "'prompt' is missing")
    assert not Path("asked.txt").exists()
    assert command("bridge", "--drop-bad-rows", function="mine.py:repair").code == 0
    assert len(load()) == 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, "no editor"),
        ({"endpoint": "http://127.0.0.1/v1"}, "no editor"),
        ({"editor": "model", "function": "mine.py:repair"}, "--editor has no meaning"),
        ({"editor": "model", "workers": 2}, "--workers has no meaning"),
        ({"corrected": "edited"}, "no column 'edited'"),
        ({"corrected": "rejected"}, "No correction differs"),
        ({"editor": "./nothing"}, "Cannot load the model"),
        ({"function": "mine.py"}, "FILE.py:NAME"),
        ({"function": "mine.py:other"}, "no function 'other'"),
        ({"function": "yours.py:repair"}, "cannot be loaded"),
        ({"function": "mine.py:repair", "split": "test"}, "no splits"),
        ({"function": "mine.py:repair", "out": "."}, "is an input"),
        ({"function": "mine.py:repair", "out": "mine.py"}, "is a file"),
    ],
)
def test_bridge_refuses_in_one_line(command, sums, flags, words):
    command("bridge", **flags).assert_refused(words)
    assert not Path("out").exists()


def test_bridge_overwrites_only_its_own_pairs_of_the_same_data(command, sums):
    save(sums, "other.jsonl")
    command("bridge", function="mine.py:repair", data="other.jsonl", out=".").assert_refused(
        "no result of this command"
    )
    for fraction in (0.5, 1):
        assert command("bridge", function="mine.py:repair", fraction=fraction).code == 0
    command("bridge", function="mine.py:repair", data="other.jsonl").assert_refused("another run")


@pytest.mark.parametrize(
    "flags", [{"delta": 1.5}, {"weighting": "constant"}, {"loss_type": "simpo", "beta": 2}]
)
def test_train_saves_what_the_trainer_makes(command, flags):
    Path("run.yaml").write_text("optim: sgd\naligner: difflib\nlr_scheduler_type: constant\n")
    options = {"learning_rate": 0.2, "max_steps": 3, **flags}
    outcome = command("train", model="model", config="run.yaml", batch_size=4, **options)
    assert "mean weight" in outcome.out, outcome.err
    assert Path("out/training.png").exists()

    trainer = build(
        BMCTrainer,
        BMCConfig,
        tiny_model(),
        "by-hand",
        aligner="difflib",
        max_grad_norm=1,
        **options,
    )
    trainer.train()
    saved = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict())


def test_train_adds_up_several_losses(command):
    flags = ["--json", "--loss-type", "sigmoid", "hinge", "--loss-weights", "2", "0.5"]
    history = data_of(command("train", *flags, model="model", max_steps=1))["history"]
    assert history[0]["loss"] == pytest.approx(2 * math.log(2) + 0.5, abs=1e-3)
    command("train", model="model", loss_type="cpo", out="other").assert_refused("'cpo'", "simpo")
    command("train", *flags[:-1], model="model", out="other").assert_refused("`loss_weights`")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.marked, self.titles, self._inside = set(), [], [], False
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self._inside = tag == "mark"
        if self._inside:
            self.titles.append(dict(attrs)["title"])

    def handle_endtag(self, tag):
        self._inside = False

    def handle_data(self, data):
        if self._inside:
            self.marked.append(data)


def test_inspect_counts_marks_and_shows_them(command):
    rows = [("a red cat", "a red cot"), ("it is", "it is not"), ("so", "so")]
    save([{"prompt": "q:", "chosen": c, "rejected": r} for c, r in rows], "<script>.jsonl")
    found = data_of(command("inspect", "--json", model="model", data="<script>.jsonl", delta=1))
    expected = {
        "pairs": 3,
        "answer_tokens": 7,
        "distance": 5 / 3,
        "shared_opening": (7 + 5 + 3) / 3,
        "marked_share": 6 / 42,
        "no_chosen_mark": 2,
        "no_rejected_mark": 1,
        "identical": 1,
        "mean_weight": 1 + 6 / 42,
        "capped_share": None,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)

    ids = tiny_tokenizer()("q:it is not", return_tensors="pt").input_ids
    logps = tiny_model()(ids).logits[0].log_softmax(dim=-1)
    later = -sum(logps[t - 1, ids[0, t]] for t in (8, 9, 10)) / 3
    assert found["later_surprise"] == pytest.approx(later.item(), abs=1e-4)

    page = Page("out/pairs.html")
    assert page.marked == list("ao not")
    assert all(title.startswith("λ 2.00") and "reward" not in title for title in page.titles)
    assert "script" not in page.tags


def test_inspect_gives_the_rewards_of_a_trained_adapter(command):
    save(tiny_pairs(2))
    options = {"model": "model", "eval_data": "pairs.jsonl", "learning_rate": 0.05, "lora": 2}
    held_out = data_of(command("train", "--json", out="run", max_steps=2, **options))["held_out"]
    outcome = command("inspect", model="run", reference="model")
    assert "A fair control" in outcome.out, outcome.err
    text = Path("out/pairs.html").read_text(encoding="utf-8")
    margins = [float(part.split("<")[0]) for part in text.split("; margin ")[1:]]
    assert sum(margins) / 2 == pytest.approx(held_out["eval_rewards/margins"], abs=2e-3)
    assert held_out["eval_rewards/margins"] > 0.1


def test_help_does_not_import_torch():
    code = "import sys, offprints.bmc_trl._cli.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
