"""`check` passes only on evidence."""

from dataclasses import replace
from pathlib import Path

import pytest

from offprints.sahara import fingerprint, knock_out
from offprints.sahara._cli.app import app, main
from testkit.commands import invoke
from testkit.gates import gate_contract

HEADS = [(0, 1), (1, 2)]


def check(case, request):
    model, tokenizer, prompts = map(request.getfixturevalue, ("model", "tokenizer", "prompts"))
    path = Path("fingerprint.json")
    fingerprint(model, tokenizer, prompts[:1] if case == "tiny" else prompts, HEADS).save(path)
    if case == "constant":
        model.lm_head.weight.data.zero_()
    if case in ("empty", "unreadable"):
        path.write_text(path.read_text()[: 0 if case == "empty" else 200])
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    return "model", "--fingerprint", path


test_contract = gate_contract(app, main, {"check": check})


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [("tiny", (), "needs 3 prompts"), ("sound", ("--min-ratio", 0), "nothing can fail")],
)
def test_undecided_is_exit_code_3(case, flags, words, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(main, "check", *check(case, request), *flags)
    assert outcome.code == 3 and "Undecided" in outcome.out and words in outcome.out


def test_a_behaviour_that_never_showed_has_no_fingerprint_and_no_pass(model, tokenizer, prompts):
    with pytest.raises(ValueError, match="none of the prompts"):
        fingerprint(model, tokenizer, prompts, HEADS, phrases="sorry", max_new_tokens=2)
    taken = fingerprint(model, tokenizer, prompts, HEADS)
    found = replace(taken, intact=replace(taken.intact, rate=0.0)).check(model, tokenizer)
    assert not found and found.verdict == "undecided" and "never showed" in repr(found)


@pytest.mark.parametrize("name", ["draws", "max_new_tokens", "shorter_than"])
def test_absurd_sizes_are_refused(name, model, tokenizer, prompts):
    with pytest.raises(ValueError, match=f"`{name}` is 10,000,000,000, and the limit"):
        knock_out(model, tokenizer, prompts, HEADS, **{name: 10**10})
