"""The anytime tests in one direction, on rounded scores, and on sorted files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from offprints.bsa_audit import Audit, Monitor, Panel, calibrate
from offprints.bsa_audit._cli.app import main
from testkit.commands import invoke

COLUMNS = "--baseline", "old", "--audited", "new"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shifted(size):
    return np.random.default_rng(0).beta([[2], [3]], 5, (2, size))


def run_test(scores, *flags):
    np.savetxt("a.csv", np.transpose(scores), "%.6f", ",", header="old,new", comments="")
    return invoke(main, "test", "a.csv", *COLUMNS, *flags)


@pytest.mark.parametrize("kind", [Audit, Monitor])
def test_only_the_given_direction_rejects(kind):
    low, high = shifted(3000)
    for way, scores, word in (("up", (low, high), "rose"), ("down", (high, low), "fell")):
        assert word in kind(direction=way).update(*scores).verdict().change.description
        kind(direction=way).update(*scores[::-1]).save("state")
        other = kind.load("state")
        assert (other.direction, other.rejected, other.undecided) == (way, False, None)


def test_a_fall_is_found_in_the_far_tail():
    old, new = 0.3 + 0.4 * np.random.default_rng(0).beta(5, 5, (2, 5000))
    new = np.where(np.arange(5000) % 33 == 0, 0, new / 0.97)
    change = Audit(direction="down").update(old, new).verdict().change
    assert change.description == "the far lower tail grew" and not new[list(change.examples)].any()


def test_the_commands_take_a_direction_and_a_state_keeps_it():
    scores = shifted(500)
    assert [run_test(scores, "--direction", way).code for way in ("down", "up")] == [0, 1]
    assert run_test(scores, "--direction", "down", "--monitor", 10**5).code == 0
    assert run_test(scores, "--state", "state").code == 1
    run_test(scores, "--state", "state", "--direction", "up").assert_refused("direction both")
    run_test(scores, "--direction", "up", "--bettor", "network").assert_refused("the mixture")
    assert not Panel(["a"], direction="down").update({"a": scores[0]}, {"a": scores[1]}).rejected


def test_a_state_of_version_1_is_for_both_directions():
    shutil.copy(Path(__file__).with_name("stored") / "mixture-1.npz", "state.npz")
    assert Audit.load("state.npz").direction == "both"


@pytest.mark.parametrize("stored", [np.float32, lambda scores: scores.round(6)])
def test_rounded_scores_are_ties(stored):
    old, new = np.random.default_rng(0).binomial(3, 0.5, (2, 2000)) / 3
    assert abs(Audit().update(stored(old), old).log_wealth) < 1e-3
    expected = Audit().update(old, new).log_wealth
    assert Audit().update(stored(old), new).log_wealth == pytest.approx(expected, abs=1e-3)
    assert calibrate(stored(old), new).epsilon == pytest.approx(calibrate(old, new).epsilon, 1e-4)


def test_a_file_is_shuffled_unless_it_is_a_log_over_time():
    draws = np.random.default_rng(0).beta(2, 5, (20, 2, 300))
    files = [scores[:, scores[0].argsort()] for scores in draws]
    assert sum(run_test(scores).code for scores in files) <= 3
    scores = files[0]
    assert run_test(scores[[0, 0]], "--out", "out").code == 0
    assert Path("out/test.md").read_text("utf-8").startswith("## bsa-audit test: passed")
    for flags in (["--no-shuffle"], ["--monitor", 1000], ["--state", "state"]):
        (result,) = json.loads(run_test(scores, *flags, "--json").out)["data"]["behaviours"]
        assert result["rejected_at"] < 100


@pytest.mark.parametrize("noise", [0, 0.1], ids=["binary", "continuous"])
def test_the_verdict_is_of_the_change_that_raised_the_alarm(noise):
    rng = np.random.default_rng(0)
    old, new = rng.random((2, 5000)) < np.repeat([[0.8, 0.5], [0.4, 0.7]], [200, 4800], axis=1)
    old, new = np.abs([old, new] - noise * rng.random((2, 5000)))
    verdict = Audit().update(old, new).verdict()
    change = verdict.change
    assert verdict.rejected_at < 200 and new.mean() > old.mean()
    assert (
        change == Audit().update(*np.array([old, new])[:, : verdict.rejected_at]).verdict().change
    )
    assert change.audited_mean < change.baseline_mean and "rose" not in change.description


@pytest.mark.parametrize("direction", ["both", "up"])
@pytest.mark.parametrize("changed", [slice(None), slice(2000), slice(-2000, None)], ids=str)
def test_the_lower_bound_of_a_long_stream_is_the_largest_epsilon_rejected(changed, direction):
    old, new = np.random.default_rng(0).beta(2, 5, (2, 20_000))
    new[changed] **= 0.7
    bound = Audit(direction=direction).update(old, new).lower_bound
    at, above = (Audit(epsilon=bound + step, direction=direction) for step in (0, 1e-4))
    assert bound > 0 and at.update(old, new).rejected and not above.update(old, new).rejected
