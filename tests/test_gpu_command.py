"""The GPU command at toy size, so that it still works when a card is at hand."""

import json
import subprocess
import sys

import pytest

from testkit.gpu import benchmarks


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "testkit.gpu", *map(str, arguments)],
        cwd=benchmarks.ROOT,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("name", benchmarks.SCRIPTS)
def test_a_benchmarks_sides_agree(name):
    rows = list(benchmarks.load(name)("toy"))
    assert any(row.get("ratio", 0) > 0 for row in json.loads(json.dumps(rows)))


def test_a_failure_is_recorded_after_the_rows_before_it(monkeypatch):
    def measure(size):
        yield {"case": size}
        raise AssertionError("They differ.")

    monkeypatch.setattr(benchmarks, "load", lambda _: measure)
    rows = benchmarks.run("sahara", "toy")
    assert rows == [{"case": "toy"}, {"failure": "AssertionError: They differ."}]


def test_it_writes_one_file(tmp_path):
    done = command("sahara", "--parts", "toy", "--out", tmp_path / "gpu.json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "gpu.json").read_text())["benchmarks"]
    assert (row["package"], row["size"], row["case"]) == ("sahara", "toy", "8 prompts")


def test_without_a_card_it_fails(tmp_path):
    done = command("--out", tmp_path / "gpu.json")
    assert done.returncode == 1 and "There is no CUDA device" in done.stderr
