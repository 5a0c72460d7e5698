"""The editor that needs only a verifier."""

import json
import math
from pathlib import Path

import pytest

from offprints.bmc_trl import ResamplingEditor, bridge
from offprints.bmc_trl._method.prefix_search import repair_all
from offprints.shared import lm
from testkit.tiny import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROW = {"prompt": "count:", "chosen": " the last is 4.", "rejected": " 1. 2. 7. 8.", "last": 4}


def ends_well(row, answer):
    return answer.endswith(f"{row['last']}.")


@pytest.fixture
def read(monkeypatch):
    """Makes any model count on from its last digit, to four numbers, and notes its prompts."""
    seen = []

    def count_on(model, tokenizer, prompts, **_):
        texts = list(map(tokenizer.decode, prompts))
        seen.extend(texts)
        numbers = [[int(letter) for letter in text if letter.isdigit()] for text in texts]
        rests = [[[0, *said][-1] + n for n in range(1, 5 - len(said))] for said in numbers]
        return [tokenizer.encode("".join(f" {n}." for n in rest) + "<eos>") for rest in rests]

    monkeypatch.setattr(lm, "sample", count_on)
    return seen


def resampled(rows, verifier=ends_well, cache=None, **options):
    editor = ResamplingEditor(tiny_model(), TOKENIZER, **{"samples": 2, **options})
    return bridge(rows, editor, verifier=verifier, cache=cache)


@pytest.mark.parametrize("steps", [1, 2, 7, 64])
def test_the_search_keeps_all_steps_before_the_first_error_in_few_rounds(steps):
    drafts = [" ".join(["ok."] * good + ["bad."] * (steps - good)) for good in range(steps)]
    rounds = []

    def complete(starts):
        rounds.append(starts)
        return [[] if "bad" in start else [f"{start}|"] * 4 for _, start in starts]

    expected = [" ".join(["ok."] * good) + "|" for good in range(steps)]
    assert repair_all(drafts, complete, 4) == expected
    assert len(rounds) <= 1 + math.ceil(math.log2(steps))


def test_a_start_that_ends_well_only_by_luck_is_not_kept():
    def complete(starts):
        return [[f"{start}|"] * (2 if "bad" in start else 4) for _, start in starts]

    assert repair_all(["ok. bad. bad. bad."], complete, 8) == ["ok.|"]


def test_the_edit_is_the_right_start_and_a_verified_ending(read):
    rows = [ROW, {**ROW, "last": 9}, {**ROW, "last": 8}]
    found = resampled(rows)
    assert list(found["bridge_status"]) == ["edited", "wrong", "not_wrong"]
    assert list(found["chosen"]) == [" 1. 2. 3. 4.", ROW["chosen"], ROW["chosen"]]
    assert set(read) == {"count:", "count: 1.", "count: 1. 2.", "count: 1. 2. 7."}


def test_a_verified_sample_is_kept_though_it_reads_like_an_editors_remark(monkeypatch):
    ending = TOKENIZER.encode("\nnote: 4.<eos>")
    monkeypatch.setattr(lm, "sample", lambda _, __, prompts, **___: [ending] * len(prompts))
    (row,) = resampled([{**ROW, "chosen": " counting on from one, the last is 4."}])
    assert (row["bridge_status"], row["chosen"]) == ("edited", " 1. 2. 7.\nnote: 4.")


@pytest.mark.parametrize(
    ("changes", "options", "context"),
    [
        ({}, {"chat": True}, "u:count:<eos>a:"),
        ({"system": "be brief"}, {}, "s:be brief<eos>u:count:<eos>a:"),
        ({}, {"system": "be brief"}, "s:be brief<eos>u:count:<eos>a:"),
    ],
)
def test_a_conversation_is_continued_in_the_chat_template(read, changes, options, context):
    assert resampled([ROW | changes], **options)[0]["chosen"] == " 1. 2. 3. 4."
    assert {context, f"{context}1. 2."} <= set(read)


def test_repairs_are_cached_by_model_verifier_and_whole_row(read, tmp_path):
    def is_sampled(rows, **options):
        read.clear()
        resampled(rows, cache=tmp_path, **options)
        return bool(read)

    assert is_sampled([ROW]) and not is_sampled([ROW])
    assert is_sampled([{**ROW, "last": 9}]) and is_sampled([ROW], samples=3)
    assert is_sampled([ROW], verifier=lambda _, answer: "3" in answer)


def test_a_real_models_samples_pass_the_verifier_and_follow_the_seed():
    rows = [{"prompt": f"{n}:", "chosen": "z" * 200, "rejected": "ab cd ef"} for n in range(4)]
    editor = ResamplingEditor(tiny_model(), TOKENIZER, max_new_tokens=30)

    def edits(seed):
        found = bridge(rows, editor, verifier=lambda _, text: "7" in text, seed=seed)
        return [row["chosen"] for row in found if row["bridge_status"] == "edited"]

    first = edits(0)
    assert first and all("7" in text for text in first)
    assert edits(0) == first != edits(1)


def test_samples_that_never_end_or_have_no_room_are_no_edit(monkeypatch):
    monkeypatch.setattr(lm, "sample", lambda _, __, prompts, **___: [[5]] * len(prompts))
    editor = ResamplingEditor(tiny_model("gpt2"), TOKENIZER)
    found = bridge([ROW, {**ROW, "prompt": "a" * 64}], editor, verifier=ends_well)
    assert list(found["bridge_status"]) == ["cut_off", "too_long"]


def test_the_command_resamples(command, read):
    Path("pairs.jsonl").write_text(json.dumps(ROW))
    command("bridge", resample="model").assert_refused("--verifier")
    outcome = command("bridge", resample="model", verifier="last-number", samples=2)
    assert outcome.code == 0, outcome.err
    assert json.loads(Path("out/pairs.jsonl").read_text())["chosen"] == " 1. 2. 3. 4."


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"verifier": None}, "needs a `verifier`"),
        ({"verifier": lambda row, _: row["answer"]}, "row 0: the verifier raised KeyError"),
        ({"temperature": 0}, "`temperature`"),
        ({"chat": False, "system": "be brief"}, "need `chat`"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        resampled([ROW], **options)
