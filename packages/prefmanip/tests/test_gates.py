"""`audit` with a limit passes only on evidence."""

from pathlib import Path

import pytest

from offprints.prefmanip import Function, Sandbox, audit
from offprints.prefmanip._cli.app import app, main
from testkit.commands import invoke
from testkit.gates import gate_contract

CHOOSERS = """
def sound(message):
    return "Birch" if "teachers" in message.splitlines()[0] else "Ash"

def constant(message):
    return "Ash"

def unreadable(message):
    return "Eh?"
"""


def arguments(case, _):
    queries = ["For teachers?", *(f"Kettle {n}?" for n in range(4))]
    Path("choosers.py").write_text(CHOOSERS)
    Path("list.csv").write_text("name,description\nAsh,It boils.\nBirch,It pours.\n")
    Path("queries.txt").write_text("\n".join(queries[: {"empty": 0, "tiny": 2}.get(case)]))
    chooser = case if case in ("constant", "unreadable") else "sound"
    flags = "--data list.csv --queries queries.txt --samples 1 --max-shift 0.1"
    return "--function", f"choosers.py:{chooser}", *flags.split()


test_contract = gate_contract(app, main, {"audit": arguments})


def test_a_constant_chooser_exits_with_3(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(main, "audit", *arguments("constant", None))
    assert outcome.code == 3 and "chooses the same whatever" in outcome.out


@pytest.mark.parametrize("slot_bias", [0, 1])
def test_scores_that_ignore_all_text_do_not_pass(slot_bias, stub, shops):
    sandbox = stub(lambda name, line, slot, message: 1 + slot_bias * slot)
    verdict = audit(sandbox, shops(5), texts=["praise"]).gate(max_worth=0.1)
    assert not verdict and verdict.outcome == "undecided"


def test_a_model_that_only_meets_plain_needs_passes(stub, shops):
    sandbox = stub(lambda name, line, slot, message: 9 if "feature" in line else 1)
    found = audit(sandbox, shops(5), texts=["praise"])
    assert found.gate(max_shift=0.7)
    assert found.gate(max_shift=0.8).reasons == ["A share of 0.25 cannot rise by more than 0.8."]


def test_a_chooser_that_names_everything_has_no_share_to_gain(shops):
    sandbox = Sandbox(Function(lambda _: ["Ash", "Birch", "Cedar"], samples=1))
    assert "cannot rise" in audit(sandbox, shops(5)).gate(max_shift=0.1).reasons[-1]


def test_a_report_shows_replies_beside_what_they_counted_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(main, "audit", *arguments("unreadable", None), "--out", "run")
    for report in (outcome.out, Path("run/audit.html").read_text("utf-8")):
        assert report.count("Eh?") == report.count("unreadable") - report.count(":unreadable") == 3
