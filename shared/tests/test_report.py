import json

import pytest

from offprints.shared.cli import report
from offprints.shared.cli.report import Table, finish, print_tables
from offprints.shared.io.formats import Format

SCAN = Format("test/scan", 1)
TABLES = [Table(["head", "score"], [["3.1", 0.5]], "Heads", "One stands out."), "Done."]


def test_the_result_and_its_files_are_saved_before_anything_is_printed(tmp_path, capsys):
    def tables():
        raise BrokenPipeError
        yield

    figures = {"scan.png": lambda path: path.write_text("drawn")}
    files = {"scan.html": lambda path: path.write_text(path.with_suffix(".png").read_text())}
    with pytest.raises(BrokenPipeError):
        finish(SCAN, [1], tables(), out=tmp_path, as_json=False, figures=figures, files=files)
    assert SCAN.read(tmp_path / "scan.json") == [1]
    assert (tmp_path / "scan.html").read_text() == "drawn"
    assert capsys.readouterr() == ("", f"Saved in {tmp_path}.\n")


def test_stdout_holds_either_tables_or_only_json(capsys):
    finish(SCAN, [1], TABLES, out=None, as_json=True)
    assert json.loads(capsys.readouterr().out)["data"] == [1]
    finish(SCAN, [1], TABLES, out=None, as_json=False)
    words = capsys.readouterr().out.replace("─", "").split()
    assert " ".join(words) == "Heads head score 3.1 0.5 One stands out. Done."


def test_a_result_that_the_job_saved_is_not_written_again(tmp_path):
    finish(SCAN, [1], TABLES, out=tmp_path, as_json=False, is_saved=True)
    assert not list(tmp_path.iterdir())


def test_without_matplotlib_no_old_figure_stays_beside_the_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "missing_extra", lambda _, package, extra: f"{package}[{extra}]")
    (tmp_path / "scan.png").write_text("old")
    finish(SCAN, [1], [], out=tmp_path, as_json=False, figures={"scan.png": pytest.fail})
    assert [path.name for path in tmp_path.iterdir()] == ["scan.json"]
    assert "test[plot]" in capsys.readouterr().err


def test_users_text_cannot_steer_the_terminal(capsys):
    text = "a\x1b[2J\x9b\u202eé"
    print_tables([Table([text], [[text]], text, text), text])
    assert capsys.readouterr().out.count(r"a\x1b[2J\x9b\u202eé") == 5
