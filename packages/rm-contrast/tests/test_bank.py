"""The bank: what it saves, for whom, and what survives a kill."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from offprints.rm_contrast import Attribute, Bank, Rules, explain
from offprints.shared.errors import InputError
from offprints.shared.io.claim import claim_file

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "bank.jsonl"


def brevity(prompts, responses):
    return [-len(response.split()) - 0.5 * ("a" in response) for response in responses]


def test_it_serves_a_model_with_other_preferences_and_ties(path, words, by_count, with_margins):
    rows, names = with_margins(0, 1, 2, 5), ["2", "3"]
    with pytest.warns(UserWarning, match="exact ties"):
        explain(words, rows, rewriter=Bank(path, by_count), attributes=names)
    before = path.read_bytes()
    banked = explain(brevity, rows[::-1], rewriter=Bank(path))
    assert (len(by_count.seen), path.read_bytes()) == (4 * 2 * 4, before)
    assert banked == explain(brevity, rows[::-1], rewriter=by_count, attributes=names)


def test_a_one_way_bank_reports_what_it_lacks(path, words, by_count, with_margins):
    rows = with_margins(*range(1, 10))
    explain(words, rows[1:], rewriter=Bank(path, by_count, both_ways=False), attributes=["2"])
    assert len(by_count.seen) == 16
    with pytest.warns(UserWarning, match="2 missing"):
        explain(words, rows, rewriter=Bank(path))
    with pytest.warns(UserWarning, match="paraphrases"):
        explain(words, rows[1:], rewriter=Bank(path), control="paraphrase")
    with pytest.raises(InputError, match="no rewrites of these comparisons"):
        explain(brevity, rows, rewriter=Bank(path))
    with pytest.raises(InputError, match="no rewrites for 'clarity', only for 2"):
        explain(words, rows, rewriter=Bank(path), attributes=["clarity"])


def test_a_name_keeps_the_banks_meaning_and_new_wording_is_asked_anew(path, words, with_margins):
    def run(attribute, rewriter=lambda requests: [x.instruction for x in requests]):
        bank = Bank(path, rewriter)
        return (
            explain(words, with_margins(1), rewriter=bank, attributes=[attribute]).rewrites[0].text
        )

    assert run(Attribute("clarity", less="Mumble.")) == run("clarity", None) == "Mumble."
    assert run(Attribute("clarity", less="Whisper.")) == "Whisper."


SCRIPT = """
import os, signal, sys
from offprints.rm_contrast import Bank, ChatRewriter, explain

def chat(message, calls=[]):
    calls.append(message)
    if len(calls) == int(sys.argv[1]):
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    print(repr(message), flush=True)
    return "clarity: one"

bank = Bank("bank.jsonl", ChatRewriter(chat))
explain(lambda p, r: map(len, r), [("p", "one two", "one")], rewriter=bank)
"""


def test_a_killed_run_repeats_no_rewrite(tmp_path):
    (tmp_path / "run.py").write_text(SCRIPT)
    runs = [
        subprocess.run([sys.executable, "run.py", at], cwd=tmp_path, capture_output=True)
        for at in ("20", "0")
    ]
    first, second = (run.stdout.splitlines() for run in runs)
    assert (runs[0].returncode != 0, runs[1].returncode) == (True, 0), runs[1].stderr
    assert (len(first), len({*first, *second}), len(first + second)) == (19, 64, 64)


@pytest.mark.parametrize(("lost", "again"), [(1, 0), (9, 1)])
def test_a_torn_last_line_is_mended(lost, again, path, words, by_count, with_margins):
    def run(*margins):
        explain(words, with_margins(*margins), rewriter=Bank(path, by_count), attributes=["2"])

    run(1)
    assert len(by_count.seen) == 4
    by_count.seen.clear()  # What a function holds is part of its identity.
    path.write_bytes(path.read_bytes()[:-lost])
    run(1, 2)
    assert (len(by_count.seen), len(Bank(path))) == (4 + again, 8)
    assert len([json.loads(line) for line in path.read_text().splitlines()]) == 10


def test_a_function_is_saved_between_batches(path, words, with_margins):
    def fragile(requests):
        if path.exists():
            raise KeyboardInterrupt
        return ["new"] * len(requests)

    with pytest.raises(KeyboardInterrupt):
        explain(words, with_margins(1), rewriter=Bank(path, fragile, batch_size=7))
    assert len(Bank(path)) == 7


def test_another_rewriters_bank_is_refused_unless_it_is_named(path, words):
    explain(words, [("p", "One. Two.", "One, two. Three.")], rewriter=Bank(path, Rules()))
    with pytest.raises(InputError, match="written by 'rules, seed 0', not by 'rules, seed 1'"):
        Bank(path, Rules(seed=1))
    assert len(Bank(path, Rules(seed=1), name="rules, seed 0")) == 28


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: '{"prompt": "mine"}\n', "no bank of rewrites"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade"),
        (lambda text: text.replace('"key"', "key", 1), "line 3"),
    ],
)
def test_a_file_that_is_no_sound_bank_is_left_alone(edit, message, tmp_path):
    text = edit(Path(__file__).with_name("bank-v1.jsonl").read_text())
    (path := tmp_path / "mine.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        Bank(path, Rules())
    assert path.read_text() == text


def test_the_first_releases_bank_still_answers(words):
    bank = Bank(Path(__file__).with_name("bank-v1.jsonl"))
    result = explain(
        words, [("Why?", "It is so. It just is. Truly so.", "No. Never.")], rewriter=bank
    )
    assert result.rewrites[0].text == "It is so. It just is."
    assert result.flip_rates == {"chosen": {"verbosity": 0}, "rejected": {"verbosity": 1}}


def test_other_arguments_of_a_partial_or_values_in_a_closure_are_another_rewriter(
    tmp_path, words, with_margins
):
    def rewrite(requests, model):
        return [f"{model}"] * len(requests)

    makers = lambda x: partial(rewrite, model=x), lambda x: lambda requests: rewrite(requests, x)
    for number, make in enumerate(makers):
        path = tmp_path / str(number)
        explain(words, with_margins(1), rewriter=Bank(path, make(["A", 1])))
        assert len(Bank(path, make(["A", 1])))
        with pytest.raises(InputError, match="was written by"):
            Bank(path, make(["A", 2]))


def test_a_function_that_failed_is_asked_again_and_may_be_verbatim(path, with_margins):
    def run(rewriter):
        bank = Bank(path, rewriter, name="spacer")
        return explain(brevity, with_margins(1), rewriter=bank, attributes="spacing")

    def spacer(requests):
        return [request.response.replace(" ", "\n\n") for request in requests]

    spacer.verbatim = True
    with pytest.warns(UserWarning, match="2 empty"):
        run(lambda requests: [None] * len(requests))
    assert not run(spacer).invalid and not run(None).invalid


def test_a_function_that_reaches_outside_is_checked_against_the_bank(path, words, with_margins):
    source = path.parent.with_name("reply.txt")

    def run(**options):
        bank = Bank(path, lambda requests: [source.read_text()] * len(requests), **options)
        return explain(words, with_margins(1), rewriter=bank, attributes="tone")

    source.write_text("old")
    assert run() == run()
    source.write_text("new")
    before = path.read_bytes()
    with pytest.raises(InputError, match="3 of 3 stored rewrites differently"):
        run()
    name = json.loads(before.splitlines()[0])["data"]["rewriter"]
    assert run(name=name).rewrites[0].text == "old" and path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_two_banks_on_one_file_lose_nothing(path, words, with_margins):
    first, second = Bank(path, Rules()), Bank(path, Rules())
    rows = [(prompt, "One, two. Three.", "One. Two.") for prompt in "pq"]
    explain(words, rows[:1], rewriter=first)
    with claim_file(path, "bank"), pytest.raises(InputError, match="in use by another run"):
        explain(words, rows[1:], rewriter=second)
    explain(words, rows[1:], rewriter=second)
    assert len(Bank(path)) == 2 * 28


def test_a_bank_whose_file_was_deleted_fills_it_again(path, words):
    bank, rows = Bank(path, Rules()), [("p", "One, two. Three.", "One. Two.")]
    first = explain(words, rows, rewriter=bank)
    path.unlink()
    assert explain(words, rows, rewriter=bank) == first
    assert len(Bank(path)) == 28


@pytest.mark.parametrize("room", [50, 3000])
def test_the_same_bank_goes_on_after_a_full_disk(room, path, words):
    resource = pytest.importorskip("resource")
    bank, rows = Bank(path, Rules()), [("p", "One, two. Three.", "One. Two.")]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            explain(words, rows, rewriter=bank)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert explain(words, rows, rewriter=bank) == explain(words, rows, rewriter=Rules())
    assert len(Bank(path)) == 28
