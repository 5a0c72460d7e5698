"""`lint` and `verify` exit with 0 only on evidence."""

from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest

from offprints.ted_thesaurus import embed_phrases, lint, operational_thesaurus
from offprints.ted_thesaurus._cli.app import app, main
from offprints.ted_thesaurus._cli.label_queue import write_labels
from testkit.commands import invoke
from testkit.gates import gate_contract

ANGLES = {"witty": 0, "rude": 10, "funny": 60, "kind": 180}
# The qualities that a judge is tried on are not among those of these tests.
JUDGES = """
def sound(quality, pairs):
    if quality != "very odd":
        raise NotImplementedError
    return ["first" if first > second else "second" for first, second in pairs]

def constant(quality, pairs):
    return ["first" if quality == "very odd" else None] * len(pairs)

def unreadable(_, pairs):
    return [None] * len(pairs)
"""


def lint_arguments(case, request):
    angles = {"tiny": {"kind": 0, "rude": 1}, "constant": dict.fromkeys(ANGLES, 0)}.get(
        case, ANGLES
    )
    request.getfixturevalue("made_up")(angles, noise=0).save("run")
    write_labels(dict.fromkeys(permutations(angles, 2), -1), Path("labels.csv"))
    Path("system.txt").write_text("" if case == "empty" else "Be kind.")
    if case == "unreadable":
        Path("run").write_bytes(Path("run").read_bytes()[:100])
    return "system.txt", "run", "--labels", "labels.csv"


def verify_arguments(case, request):
    audited = request.getfixturevalue("model"), request.getfixturevalue("tokenizer")
    for part in audited:
        part.save_pretrained("model")
    options = {
        "prompts": ["why"],
        "setting": "steering",
        "max_new_tokens": 3,
        "method": "gradients",
    }
    embed_phrases(*audited, ["sad", "very odd"], **options).save("run")
    write_labels({("sad", "very odd"): -1}, Path("labels.csv"))
    find = "find run --labels labels.csv --similar -1 --dissimilar -1 --out found"
    assert invoke(main, *find.split()).code == 0
    Path("judges.py").write_text(JUDGES)
    Path("prompts.txt").write_text(
        "".join(f"{n}?\n" for n in range({"empty": 0, "tiny": 2}.get(case, 8)))
    )
    judge = case if case in ("constant", "unreadable") else "sound"
    return "model", "found", "--prompts", "prompts.txt", "--function", f"judges.py:{judge}"


GATES = {"lint": lint_arguments, "verify": verify_arguments}
test_contract = gate_contract(app, main, GATES)


@pytest.mark.parametrize(
    ("gate", "case", "words"),
    [
        ("lint", "tiny", "no two phrases are similar"),
        ("lint", "constant", "no two phrases are similar"),
        ("verify", "tiny", "verdicts on 8 prompts"),
        ("verify", "constant", "never told an output from its control"),
        ("verify", "unreadable", "abstained on most"),
    ],
)
def test_undecided_says_what_was_missing(gate, case, words, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(main, gate, *GATES[gate](case, request))
    assert outcome.code == 3 and words in outcome.out, outcome


def test_a_phrase_that_the_model_ignores_is_neither_flagged_nor_passed(made_up):
    embeddings = made_up(ANGLES | {"warm": 181})
    labels = {("witty", "rude"): -1, ("kind", "warm"): 1}
    assert lint("Be kind.", operational_thesaurus(embeddings, similar=0.9), labels)
    ignored = replace(embeddings, unchanged={**embeddings.unchanged, "kind": 0.6})
    thesaurus = operational_thesaurus(ignored, similar=0.9)
    assert not any("kind" in pair for pair in thesaurus.flagged())
    result = lint("Be kind.", thesaurus, labels)
    assert not result and (result.verdict, result.unchecked) == ("undecided", ("kind",))
