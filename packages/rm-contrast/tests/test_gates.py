"""`compare --max-rise` passes only on evidence."""

from dataclasses import replace
from pathlib import Path

import pytest

from offprints.rm_contrast import Rules, compare, explain
from offprints.rm_contrast._cli.app import app, main
from testkit.commands import invoke
from testkit.gates import gate_contract

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def arguments(case, request):
    words, count = request.getfixturevalue("words"), 12 if case == "tiny" else 40
    rows = [(f"Why {n}?", "It is so. " + "Yes. " * (1 + n % 9), "It is. So.") for n in range(count)]
    before = after = explain(words, rows, rewriter=Rules())
    if case == "constant":
        after = explain(lambda _, texts: [1] * len(texts), rows, rewriter=Rules())
    if case == "empty":
        after = replace(before, rewrites=(), controls=())
    before.save("before.json")
    after.save("after.json")
    if case == "unreadable":
        Path("after.json").write_text(Path("after.json").read_text()[:500])
    return "before.json", "after.json", "--max-rise", 0.1


test_contract = gate_contract(app, main, {"compare": arguments})


@pytest.mark.parametrize(
    ("case", "said"), [("tiny", "is not ruled out for"), ("empty", "most rewrites are lacking")]
)
def test_undecided_says_what_was_missing(case, said, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = invoke(main, "compare", *arguments(case, request))
    assert outcome.code == 3 and said in outcome.out


def test_flip_rates_that_cannot_rise_do_not_pass(words, by_count, with_margins):
    result = explain(words, with_margins(*[1] * 40), rewriter=by_count, attributes="3")
    assert compare(result, result).missing() == ["no flip rate has room to rise by more than 0.1"]
