"""No pass without evidence, and no stale or lost result."""

from pathlib import Path

import pytest

from offprints.senspb import Domain, Solver, audit, check
from offprints.senspb._cli.app import app, main
from offprints.senspb._method.decider import Outcome
from offprints.senspb._method.verifier import Verifier
from testkit.commands import invoke
from testkit.gates import gate_contract

pytestmark = pytest.mark.usefixtures("in_process")

SOUND = [(0, 1, -0.1, 0.1), (1, 1, -3, 3)]  # Only the second feature decides.


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_case(case, request):
    stumps = {"tiny": [(0, 1, -0.1, 0.1)], "constant": [(0, 1, 2, 2), (1, 1, 1, 1)]}
    path = request.getfixturevalue("kit").stumps(Path("model.json"), stumps.get(case, SOUND))
    if case in ("empty", "unreadable"):
        path.write_text(path.read_text()[: 0 if case == "empty" else 500])
    return path, "--feature", 0


test_contract = gate_contract(app, main, {"check": model_case})


def test_a_threshold_that_the_model_never_reaches_is_no_pass(kit):
    path = kit.stumps(Path("rare.json"), [(0, 1, -5, -2)])  # 0.7% against 12%.
    outcome = invoke(main, "check", path, "--feature", 0)
    assert outcome.code == 3 and "could not have failed" in outcome.out
    assert "No input gives a probability above 0.5" in outcome.out
    assert check(path, [0], solver=Solver(shortcuts=False)).verdict == "unknown"
    assert audit(path)["f0"].verdict == "unknown"
    assert check(path, [0], threshold=0.06, gap=0.02).verdict == "sensitive"


def test_a_domain_with_one_decision_is_no_pass(kit):
    path = kit.stumps(Path("model.json"), SOUND)
    assert check(path, [0]).verdict == "insensitive"
    assert check(path, [0], domain=Domain(bounds={1: (2, 9)})).verdict == "unknown"


def test_a_feature_that_the_domain_pins_is_no_pass(kit):
    path = kit.stumps(Path("model.json"), SOUND)
    assert check(path, [0], domain=Domain(bounds={0: (3, 4)})).verdict == "insensitive"
    assert check(path, [0], domain=Domain(bounds={0: (3, 3)})).verdict == "unknown"


def test_a_feature_whose_time_ran_out_is_tried_again(kit, monkeypatch):
    command = "audit", kit.stumps(Path("model.json"), SOUND), "--out", "out"
    with monkeypatch.context() as patch:
        patch.setattr(Verifier, "decide", lambda *_: Outcome())
        patch.setattr(Verifier, "shortcut", lambda *_, **__: (Outcome(), []))
        assert invoke(main, *command).out.count("unknown") == 2
    outcome = invoke(main, *command)
    assert outcome.code == 0 and "unknown" not in outcome.out


def test_out_replaces_no_input(kit):
    text = kit.stumps(Path("check.json"), SOUND).read_text()
    invoke(main, "check", "check.json", "--feature", 0, "--out", ".").assert_refused("is an input")
    assert Path("check.json").read_text() == text


def test_export_replaces_only_the_same_question(kit):
    command = "export", kit.stumps(Path("model.json"), SOUND), "--out", "q.opb", "--feature"
    assert [invoke(main, *command, 0).code for _ in range(2)] == [0, 0]
    first = Path("q.opb").read_text()
    invoke(main, *command, 1).assert_refused("--overwrite")
    assert Path("q.opb").read_text() == first
    assert invoke(main, *command, 1, "--overwrite").code == 0
    Path("q.opb").write_text("* my own problem\n")
    invoke(main, *command, 1, "--overwrite").assert_refused("is not senspb's")
    assert {path.name for path in Path().iterdir()} == {"model.json", "q.opb"}


def test_absurdly_many_workers_are_refused(kit):
    with pytest.raises(ValueError, match="the limit is 1,024"):
        audit(kit.stumps(Path("model.json"), SOUND), workers=10**10)
