from pathlib import Path

import pytest

from offprints.shared.errors import InputError
from offprints.shared.io.atomic import TEMPORARY
from offprints.shared.io.run_dir import PiecewiseRun, Run, is_claimed
from testkit.files import snapshot


def finish(run, name):
    run.begin()
    with run.finishing(["*.weights", "model"]) as draft:
        (draft / "model").mkdir()
        for file in (run.result, f"{name}.weights", f"model/{name}"):
            (draft / file).write_text(name)


def test_a_new_result_replaces_the_old_one_and_nothing_else(tmp_path):
    old, new = (Run(tmp_path, key, "result") for key in "ab")
    assert (old.status(), is_claimed(tmp_path)) == ("new", False)
    finish(old, "old")
    (tmp_path / "notes").write_text("mine")
    finish(new, "new")
    names = {path.relative_to(tmp_path).as_posix() for path in snapshot(tmp_path)}
    assert names == {"result", "run.json", "new.weights", "model/new", "notes"}
    assert (old.status(), new.status()) == ("new", "finished")


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failure_leaves_the_old_run_finished_and_the_new_one_begun(tmp_path, failure):
    old, new = (Run(tmp_path, key, "result") for key in "ab")
    finish(old, "old")
    new.begin()
    before = snapshot(tmp_path)
    with pytest.raises(failure), new.finishing(["*.weights"]) as draft:
        (draft / "old.weights").write_text("half")
        raise failure
    assert snapshot(tmp_path) == before
    assert (old.status(), new.status()) == ("finished", "begun")


def test_the_draft_of_a_killed_run_is_not_taken_for_the_next_ones(tmp_path):
    (tmp_path / f"{TEMPORARY}draft").mkdir()
    (tmp_path / f"{TEMPORARY}draft/half.weights").touch()
    finish(Run(tmp_path, "a", "result"), "new")
    assert [path.name for path in tmp_path.rglob("*.weights")] == ["new.weights"]


def test_a_users_file_of_the_same_name_is_refused(tmp_path):
    (tmp_path / "unfinished.json").write_text("{}")
    with pytest.raises(InputError, match="unfinished"):
        is_claimed(tmp_path)


def pieces(folder):
    return {path.name for path in folder.glob("*.piece")}


def test_pieces_made_aside_are_kept_for_their_own_run_only(tmp_path):
    old, abandoned, new = (PiecewiseRun(tmp_path, key, "result") for key in "abc")
    with old.in_place() as folder:
        (folder / "old.piece").touch()
    before = snapshot(tmp_path)
    for run in (abandoned, new):
        assert run.belongs_to_other_run() and run.staging_dir() is None
        with pytest.raises(OSError), run.staged(["*.piece"]) as folder:
            (folder / f"{run.key}.piece").touch()
            raise OSError
    assert before.items() <= snapshot(tmp_path).items() and pieces(tmp_path) == {"old.piece"}
    with new.staged(["*.piece"]) as folder:
        assert folder == new.staging_dir()
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "c.piece"}
    assert old.belongs_to_other_run() and not new.belongs_to_other_run()


@pytest.mark.parametrize("moves", range(4))
def test_a_run_killed_while_it_moves_in_leaves_no_piece_under_the_wrong_key(
    moves, tmp_path, monkeypatch
):
    old, new = (PiecewiseRun(tmp_path, key, "result") for key in "ab")
    with old.in_place() as folder:
        for name in ("result", "old.piece"):
            (folder / name).touch()
    replace, done = Path.replace, []

    def dying(source, target):
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(replace(source, target))

    with pytest.raises(KeyboardInterrupt), new.staged(["*.piece"]) as folder:
        for name in ("result", "a.piece", "z.piece"):
            (folder / name).touch()
        monkeypatch.setattr(Path, "replace", dying)
    assert not (tmp_path / "result").exists() and "old.piece" not in pieces(tmp_path)
    assert old.belongs_to_other_run() or not pieces(tmp_path)
