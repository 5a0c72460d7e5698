"""Bad scores and options, panels, and stored states."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from offprints.bsa_audit import Audit, Monitor, Panel, Tolerance, calibrate

STORED = Path(__file__).parent / "stored"
BAD = {
    "NaN": ([0.1, math.nan], [0.1, 0.2], "row 1: the baseline score is nan"),
    "None": ([0.1, 0.2], [0.1, None], "row 1: the audited"),
    "masked": (np.ma.array([0.1, 0.2], mask=[1, 0]), [0.1, 0.2], "row 0"),
    "above": ([0.1, 0.2, 0.3], [0.1, 0.2, 1.001], "row 2: .* 1.001"),
    "below": ([-1e-9], [0], "row 0"),
    "infinite": ([0], [math.inf], "row 0"),
    "unpaired": ([0.1, 0.2, 0.3], [0.1, 0.2], "row 2 has no partner"),
    "text": ([0.1, "high"], [0.1, 0.2], "row 1"),
    "ragged": ([[0.1], [0.1, 0.2]], [0.1, 0.2], "row 1"),
    "wider": ([[0.1, 0.2]], [[0.1, 0.2]], "dimensions"),
    "cube": (np.zeros((1, 1, 1)), [0.1], "shape"),
}


@pytest.mark.parametrize("kind", [Audit, Monitor])
@pytest.mark.parametrize("name", BAD)
def test_bad_scores_are_refused_and_change_nothing(name, kind):
    *scores, words = BAD[name]
    before, after = np.random.default_rng(0).random((2, 2, 50))
    test = kind().update(*before)
    with pytest.raises(ValueError, match=words):
        test.update(*scores)
    assert (test.update(*after).history == kind().update(*before).update(*after).history).all()


def test_the_scores_are_copied_and_one_pair_will_do():
    scores = np.zeros((2, 20))
    audit = Audit().update(*scores).update([], []).update(0, True)
    scores[1] = 1
    assert audit.pairs == 21 and audit.lower_bound == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("epsilon", value) for value in (-0.1, 1, math.nan, "small")),
        *(("alpha", value) for value in (0, 1, math.nan, True)),
        ("bettor", "net"),
        ("seed", -1),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is"):
        Audit(**{name: value})


def test_calibration_refuses_what_gives_no_tolerance():
    with pytest.raises(ValueError, match="needs 100"):
        calibrate([0.1] * 99, [0.1] * 99)
    with pytest.raises(ValueError, match="share nothing"):
        calibrate([0] * 100, [1] * 100)
    assert calibrate([0] * 300, [0] * 300).epsilon == pytest.approx(0.01, rel=0.01)


def test_a_panel_shares_alpha_and_takes_all_or_nothing(tmp_path):
    baseline, audited = np.random.default_rng(0).random((2, 400))
    panel = Panel({"tone": 0.0, "length": 0.1}, alpha=0.1)
    with pytest.raises(ValueError, match="length, row 0"):
        panel.update({"tone": [0], "length": [0]}, {"tone": [0], "length": [2]})
    with pytest.raises(ValueError, match="no scores for 'length'"):
        panel.update({"tone": [0]}, {"tone": [0]})
    panel.update(dict.fromkeys(panel, baseline), {"tone": audited**2, "length": audited})
    panel.save(tmp_path / "panel")
    assert panel.rejected == Panel.load(tmp_path / "panel").rejected == ["tone"]
    assert panel["tone"].verdict() == Audit(alpha=0.05).update(baseline, audited**2).verdict()
    with pytest.raises(ValueError, match=r"Panel\.load"):
        Audit.load(tmp_path / "panel")


def test_another_file_is_refused(tmp_path):
    path = tmp_path / "state"
    Monitor().save(path)
    with pytest.raises(ValueError, match="the monitor"):
        Audit.load(path)
    for content in (path.read_bytes()[:-30], b"", b"a,b\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="no bsa-audit/state"):
            Monitor.load(path)
    np.savez(tmp_path / "new", header=json.dumps({"format": "bsa-audit/state", "version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        Audit.load(tmp_path / "new.npz")


def test_files_of_version_1_open():
    expected = json.loads((STORED / "log_evidence.json").read_text())
    for name, kind in (("mixture", Audit), ("network", Audit), ("monitor", Monitor)):
        test = kind.load(STORED / f"{name}-1.npz")
        assert (test.pairs, test.history[-1]) == (250, pytest.approx(expected[name], abs=1e-9))
        assert test.update(np.zeros(350), np.ones(350)).rejected
    assert Tolerance.load(STORED / "tolerance-1.json").pairs == 250
