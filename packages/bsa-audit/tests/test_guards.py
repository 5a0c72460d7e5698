"""Ways in which a pair could count twice, or a gate pass on nothing."""

import signal

import numpy as np
import pytest

from offprints.bsa_audit import Audit, Panel
from offprints.bsa_audit._cli.app import main
from offprints.shared.io.records import iter_records
from testkit.commands import invoke

COLUMNS = "--baseline", "old", "--audited", "new"


def write(path, scores):
    path.write_text("old,new\n" + "".join(f"{old},{new}\n" for old, new in scores))
    return path


def test_an_interrupted_update_is_neither_continued_nor_saved(tmp_path, monkeypatch):
    panel, scores = Panel(["a", "b"]), {"a": [0.1], "b": [0.2]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(panel["b"], "_evidence", lambda *_: signal.default_int_handler(0, None))
        panel.update(scores, scores)
    for call in (lambda: panel["a"].update([0], [0]), lambda: panel["b"].save(tmp_path / "x.npz")):
        with pytest.raises(ValueError, match="interrupted"):
            call()


def test_a_repeated_file_of_yes_and_no_is_not_appended(tmp_path):
    first, second = np.random.default_rng(0).integers(2, size=(2, 60, 2))
    flags = *COLUMNS, "--state", tmp_path / "state.npz", "--append"
    for scores in (first, second):
        assert invoke(main, "test", write(tmp_path / "a.csv", scores), *flags).code == 0
    invoke(main, "test", tmp_path / "a.csv", *flags).assert_refused("has had")


def test_a_network_that_has_not_learned_passes_nothing(tmp_path):
    path = write(tmp_path / "a.csv", [(0, 1)] * 99)
    assert invoke(main, "test", path, *COLUMNS, "--bettor", "network").code == 3


@pytest.mark.parametrize(("rates", "word"), [((0.7, 0.8), "rose"), ((0.3, 0.2), "fell")])
def test_yes_and_no_have_only_a_rate(rates, word):
    scores = np.random.default_rng(0).random((2, 3000)) < np.array(rates)[:, None]
    assert Audit().update(*scores.astype(float)).verdict().change.description == f"the rate {word}"


def test_a_terminated_pipe_keeps_its_pairs(tmp_path, monkeypatch):
    path = write(tmp_path / "a.csv", [(0, 0)] * 5)

    def piped(_, required):
        yield from iter_records(path, required=required)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("offprints.bsa_audit._cli.inputs.iter_records", piped)
    state = tmp_path / "state.npz"
    assert invoke(main, "test", "-", *COLUMNS, "--state", state, "--append").code == 130
    assert Audit.load(state).pairs == 5
