"""`--out`, through a small command."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from offprints.shared.cli.app import make_app, run
from offprints.shared.cli.output import check_outside, saves
from offprints.shared.cli.report import finish
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.claim import claim_file, claim_folder, lock_folder
from offprints.shared.io.formats import Format
from offprints.shared.io.tensors import TensorFormat
from testkit.commands import invoke
from testkit.files import snapshot

COUNT = Format("shared/count", 1)
app = make_app("shared", "A command for tests.")


def count(data: Path, *, scale: int = 1, out: Path | None = None, json: bool = False):
    Cache(out and out / "cache").put(scale, 1)
    total = scale * (len(list(data.glob("*.txt"))) if data.is_dir() else int(data.read_text()))
    files = {"count.html": lambda path: path.write_text(str(total))}
    finish(COUNT, total, [str(total)], out=out, as_json=json, files=files)


count.__module__ = "offprints.shared.tests"
FILES = ("count.json", "count.html")
app.command(saves(*FILES, untrusted_cache=lambda options: "the scale")(count))
app.command(saves(*FILES, is_unique=True)(count), name="once")
app.command(saves(*FILES, continues=lambda options: options["scale"])(count), name="more")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("3")


def command(line):
    return invoke(partial(run, app), *line.split())


def assert_refused_unchanged(line, *words):
    before = snapshot(".")
    command(line).assert_refused(*words)
    assert snapshot(".") == before


def test_the_same_run_may_be_repeated_and_another_needs_overwrite():
    assert command("count a.txt --out o").code == command("count a.txt --out o --json").code == 0
    assert command(f"count {Path('a.txt').absolute()} --out o").code == 0
    assert_refused_unchanged("count a.txt --out o --scale 2", "another run", "--overwrite")
    Path("a.txt").write_text("4")
    assert_refused_unchanged("count a.txt --out o", "another run")
    assert command("count a.txt --out o --overwrite").code == 0
    assert COUNT.read(Path("o/count.json")) == 4
    assert sorted(os.listdir("o")) == [".offprints.json", "cache", "count.html", "count.json"]  # noqa: PTH208


def test_a_run_that_is_never_the_same_needs_overwrite_and_stores_no_hash_of_its_input():
    records = []
    for flags in ("", "--overwrite"):
        assert command(f"once a.txt --out o {flags}").code == 0
        records.append(Format("offprints/owners", 1).read(Path("o/.offprints.json")))
    assert records[0]["files"]["count.html"]["run"] != records[1]["files"]["count.html"]["run"]
    assert_refused_unchanged("once a.txt --out o", "another run")


def test_a_run_that_continues_may_have_new_input():
    command("more a.txt --out o")
    Path("a.txt").write_text("4")
    assert command("more a.txt --out o").code == 0
    assert_refused_unchanged("more a.txt --out o --scale 2", "another run")


def test_an_unrecorded_checkpoint_is_ours_if_it_says_so():
    for package in ("shared", "other"):
        TensorFormat(f"{package}/checkpoint", 1).write(Path(package, "a.safetensors"), {})
    with claim_folder(Path("shared"), ["a.*"], package="shared", key=None):
        pass
    with pytest.raises(InputError, match="no result of this command"):
        claim_folder(Path("other"), ["a.*"], package="shared", key=None).__enter__()


def test_a_file_of_unknown_origin_beside_an_unrecorded_result_is_not_lost():
    Format("shared/result", 1).write(Path("old/result.json"), {})
    Path("old/plot.png").write_text("mine")
    with claim_folder(Path("old"), ["*.*g", "r*.json"], package="shared", key="k", overwrite=True):
        Path("old/plot.png").write_text("new")
    assert [path.read_text() for path in Path("old/.offprints-kept").iterdir()] == ["mine"]


@pytest.mark.parametrize("out", [".", "results"])
def test_results_inside_a_folder_of_input_do_not_count_as_input(out):
    assert [command(f"count . --out {out}").code for _ in range(2)] == [0, 0]


def test_an_input_is_never_replaced():
    Path("count.json").write_text("5")
    assert_refused_unchanged("count count.json --out . --overwrite", "count.json is an input")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("count.html", "mine"),
        ("count.json", "{}"),
        ("count.json", '{"format": "a/b", "version": 1}'),
    ],
)
def test_someone_elses_file_is_never_replaced(name, text):
    Path(name).write_text(text)
    assert_refused_unchanged("count a.txt --out . --overwrite", name, "no result of this command")


def test_an_edited_result_is_never_replaced():
    command("count a.txt --out o")
    Path("o/count.html").write_text("my notes")
    assert_refused_unchanged("count a.txt --out o --overwrite", "count.html has been edited")


def test_a_result_without_a_record_is_another_runs():
    COUNT.write(Path("o/count.json"), 9)
    Path("o/count.html").write_text("9")
    assert_refused_unchanged("count a.txt --out o", "another run")
    assert command("count a.txt --out o --overwrite").code == 0


def test_an_unfinished_run_with_an_untrusted_cache_is_refused_and_left_whole():
    Format("offprints/cache", 1).write(Path(f"o/cache/{content_key(1)}.json"), 1)
    assert_refused_unchanged("count a.txt --out o", "does not record the scale")
    assert command("count a.txt --out o --overwrite").code == 0


def test_a_second_run_at_the_same_time_is_refused():
    with claim_folder(Path("o"), [], package="shared", key="first"):
        command("count a.txt --out o").assert_refused("in use by another run")
    with claim_file(Path("state"), "--state"), pytest.raises(InputError, match="another --state"):
        claim_file(Path("state"), "--state").__enter__()
    assert [path.name for path in Path().iterdir()] == ["a.txt"]


def test_a_failed_run_leaves_the_old_result_protected():
    command("count a.txt --out o")
    Path("b.txt").write_text("not a number")
    assert command("count b.txt --out o --overwrite").code == 2
    assert_refused_unchanged("count a.txt --out o --scale 2", "another run")
    assert command("count a.txt --out o").code == 0


KILLED = """
import os, signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.claim import lock_folder, claim_folder
with claim_folder(Path("o"), ["*.html"], package="shared", key="first"):
    Path("o/count.html").write_text("1")
    with atomic_write(Path("o/count.json")) as draft:
        draft.write_text("{")
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_after_a_kill_the_lock_is_free_and_the_next_run_cleans_up():
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    with claim_folder(Path("o"), ["*.html"], package="shared", key="first"):
        pass
    assert sorted(path.name for path in Path("o").iterdir()) == [".offprints.json", "count.html"]


def test_an_out_that_is_a_file_is_refused():
    assert_refused_unchanged("count a.txt --out a.txt/o", "is a file")


def test_an_out_among_the_inputs_can_be_refused():
    check_outside(Path("../elsewhere"), Path())
    with pytest.raises(InputError, match="inside the input's folder"):
        check_outside(Path("o"), Path())


def test_the_flag_is_described():
    assert "Replace the result of another run" in command("count --help").out


def test_a_job_inside_a_claim_may_lock_its_folder_but_another_thread_may_not():
    def lock():
        with lock_folder(Path("o")):
            pass

    with claim_folder(Path("o"), ["a"], package="shared", key=None), ThreadPoolExecutor(1) as pool:
        lock()
        with pytest.raises(InputError, match="in use"):
            pool.submit(lock).result()
