import sys
from pathlib import Path

import pytest

from offprints.shared.cli.user_code import load_function, names_function, source_files
from offprints.shared.errors import InputError

MINE = """
from __future__ import annotations
from dataclasses import dataclass
import its_neighbour

@dataclass
class Scorer:
    weight: int = its_neighbour.WEIGHT

    @staticmethod
    def score():
        return Scorer().weight
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("code").mkdir()
    Path("code/mine.py").write_text(MINE)
    Path("code/its_neighbour.py").write_text("WEIGHT = 7")
    Path("broken.py").write_text("1 / 0")


def test_a_file_runs_as_a_script_would_and_leaves_no_litter():
    assert load_function("code/mine.py:Scorer.score", "--function")() == 7
    assert sys.path[-1] == str(Path("code").resolve()) != sys.path[0]
    assert not Path("code/__pycache__").exists()


def test_an_installed_module_is_found_by_name():
    assert load_function("math:sqrt", "--function")(9) == 3


@pytest.mark.parametrize("name", ["org/model", "gpt2", r"C:\models\mine", "code/mine.py"])
def test_a_models_name_is_no_function(name):
    assert not names_function(name)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("code/mine.py", "FILE.py:NAME"),
        ("absent.py:f", "cannot be loaded"),
        ("broken.py:f", "division by zero"),
        ("math:pi", "no function 'pi'"),
    ],
)
def test_a_failure_names_the_flag_and_the_cause(spec, words):
    with pytest.raises(InputError, match=f"--function.*{words}"):
        load_function(spec, "--function")


def test_a_functions_source_includes_the_files_beside_it_that_it_imports(tmp_path):
    sources = {
        "main": "import json, helper",
        "helper": "from deep import x",
        "deep": "",
        "other": "",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    found = source_files(f"{tmp_path}/main.py:score")
    assert [path.stem for path in found] == ["main", "deep", "helper"]
