"""No pass without evidence, and no lost result."""

import json
from pathlib import Path

import numpy as np
import pytest

from offprints.poset_knorm import Mechanism, Poset, audit
from offprints.poset_knorm._cli import report
from offprints.poset_knorm._cli.app import app, main
from testkit.commands import invoke
from testkit.files import failing_writes
from testkit.gates import gate_contract

POSET = Poset(["a", "b"])
RELEASE = "release", "poset.json", "rows.csv", "--epsilon", 1, "--json"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("offprints.poset_knorm._method.forecast._WORK", 3000)
    Path("poset.json").write_text('{"elements": ["a", "b"]}')
    Path("rows.csv").write_text("a,b\n" + "1,0\n" * 50)


def noise_case(case, _):
    noise = Mechanism(POSET, epsilon=1).simulate_noise(500, seed=0)
    rows = {"sound": noise, "empty": noise[:0], "tiny": noise[:9], "constant": noise[[0] * 500]}
    values = rows.get(case, np.full_like(noise, np.nan))
    np.savetxt("noise.csv", values, delimiter=",", header="a,b", comments="")
    return "poset.json", "--noise", "noise.csv"


test_contract = gate_contract(app, main, {"audit": noise_case})


def test_draws_that_could_show_no_bias_are_refused():
    with pytest.raises(ValueError, match="10 draws would show no bias"):
        audit(Poset(["a"]), np.full((10, 1), 0.5))
    assert audit(Poset(["a"]), np.full((11, 1), 0.5)).biased


def test_too_few_draws_leave_the_command_undecided():
    outcome = invoke(main, "audit", "poset.json", "--draws", 9)
    assert (outcome.code, outcome.out) == (3, "") and "too many for 9 draws" in outcome.err


def test_out_replaces_no_input_and_no_foreign_file():
    Path("poset.json").rename("plan.json")
    Path("audit.json").write_text(text := '{"format": "prefmanip/audit", "version": 1}')
    invoke(main, "plan", "plan.json", "--epsilon", 1, "--out", ".").assert_refused("is an input")
    outcome = invoke(main, "audit", "plan.json", "--out", ".", "--overwrite")
    outcome.assert_refused("is no result of this command")
    assert Path("audit.json").read_text() == text


def test_the_key_of_a_release_does_not_come_from_its_records():
    keys = set()
    for _ in range(2):
        assert invoke(main, *RELEASE, "--out", "out", "--overwrite").code == 0
        files = json.loads(Path("out/.offprints.json").read_text())["data"]["files"]
        keys.add(files["release.json"]["run"])
    assert len(keys) == 2


def test_a_release_that_cannot_be_saved_is_printed():
    with failing_writes("release.json"):
        outcome = invoke(main, *RELEASE, "--out", "out")
    assert outcome.code == 2 and "release.json" in outcome.err
    assert [row["element"] for row in json.loads(outcome.out)["data"]["counts"]] == ["a", "b"]


def test_a_release_that_cannot_be_printed_is_saved(monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(report, "finish", closed)
    assert invoke(main, *RELEASE, "--out", "out").code == 2
    assert len(report.RELEASE.read(Path("out/release.json"))["counts"]) == 2


def test_absurd_sizes_are_refused():
    invoke(main, "audit", "poset.json", "--draws", 10**11).assert_refused("--draws")
    wide = Mechanism(Poset.from_thresholds({"age": list(range(200))}), epsilon=1)
    for call in (
        lambda: audit(POSET, draws=10**11),
        lambda: Mechanism(POSET, epsilon=1e6, max_records=10**11),
        lambda: wide.simulate_noise(10**7, seed=0),
    ):
        with pytest.raises(ValueError, match="the limit is"):
            call()
