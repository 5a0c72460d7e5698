import pytest

from offprints.shared.errors import InputError
from offprints.shared.runs import Run, is_claimed
from testkit.files import snapshot


def finish(run, name):
    run.begin()
    with run.finishing(["*.weights", "model"]) as draft:
        (draft / "model").mkdir()
        for file in (run.result, f"{name}.weights", f"model/{name}"):
            (draft / file).write_text(name)


def test_a_new_result_replaces_the_old_one_and_nothing_else(tmp_path):
    old, new = (Run(tmp_path, key, "result") for key in "ab")
    assert (old.standing(), is_claimed(tmp_path)) == ("new", False)
    finish(old, "old")
    (tmp_path / "notes").write_text("mine")
    finish(new, "new")
    names = {path.relative_to(tmp_path).as_posix() for path in snapshot(tmp_path)}
    assert names == {"result", "run.json", "new.weights", "model/new", "notes"}
    assert (old.standing(), new.standing()) == ("new", "finished")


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
    assert (old.standing(), new.standing()) == ("finished", "begun")


def test_the_draft_of_a_killed_run_is_not_taken_for_the_next_ones(tmp_path):
    (tmp_path / ".draft").mkdir()
    (tmp_path / ".draft/half.weights").touch()
    finish(Run(tmp_path, "a", "result"), "new")
    assert [path.name for path in tmp_path.rglob("*.weights")] == ["new.weights"]


def test_a_users_file_of_the_same_name_is_refused(tmp_path):
    (tmp_path / "unfinished.json").write_text("{}")
    with pytest.raises(InputError, match="unfinished"):
        is_claimed(tmp_path)
