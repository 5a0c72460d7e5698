"""Damaged files are read or refused in one line, and never crash a reader."""

import gzip
import json
import tomllib

import pytest

from offprints.poset_knorm import Mechanism, Poset
from testkit.fuzz import assert_reads_or_refuses

POSETS = {
    "poset.toml": """version = 2
elements = ["runs", "has_pet"]
implies = [["pet", "has_pet"]]
skip_logic = { daily = "smokes", retired = ["has_worked"] }
thresholds = { age = [18, 40.5] }
taxonomy.animals.pet = ["cat", { bird = ["parrot"] }]
yes = ["Checked", 1]
columns.animals = { separator = ",", per_record = "one" }
columns.runs = { no = ["never"] }
columns.region = { groups = ["north", 2] }
""",
    "poset.csv": "element,implies\ndaily,smokes\nruns,\n",
}
POSETS["poset.json"] = json.dumps(tomllib.loads(POSETS["poset.toml"]))


@pytest.mark.parametrize("name", POSETS)
def test_a_poset(name, tmp_path):
    (path := tmp_path / name).write_text(POSETS[name])
    assert_reads_or_refuses(lambda: Poset.load(path), path, 400)


def test_records(tmp_path):
    (path := tmp_path / "rows.csv").write_text("id,age,pet\n1,41.5,cat\n2,,any\n")
    sections = {"thresholds": {"age": [18, 40]}, "taxonomy": {"pet": {"any": ["cat"]}}}
    (tmp_path / "poset.json").write_text(json.dumps(sections))
    mechanism = Mechanism(Poset.load(tmp_path / "poset.json"), epsilon=1)
    assert_reads_or_refuses(lambda: mechanism.release(path, person="id"), path)


def test_gzipped_records(tmp_path):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b'a,b\n1,"x"\n0,y\n', mtime=0))
    mechanism = Mechanism(Poset(["a"]), epsilon=1)
    assert_reads_or_refuses(lambda: mechanism.release(path), path)
