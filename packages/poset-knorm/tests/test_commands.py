"""The commands, and the examples in the docs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from offprints.poset_knorm import Mechanism, Poset
from offprints.poset_knorm._cli.app import main
from testkit.commands import assert_prints, invoke, readme_examples

PACKAGE = Path(__file__).parents[1]
HEADER = "id,smokes,daily,=vapes\n"
ROWS = "".join(f"{n},{n % 2},{int(n % 6 == 1)},0\n" for n in range(7919))
RELEASE = ("release", "poset.json", "rows.csv", "--epsilon", 0.5, "--person", "id")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("offprints.poset_knorm._method.forecast._WORK", 3000)
    poset = {"elements": ["smokes", "daily", "=vapes"], "implies": [["daily", "smokes"]]}
    Path("poset.json").write_text(json.dumps(poset))
    Path("rows.csv").write_text(HEADER + ROWS)


def test_plan_reads_no_data():
    Path("rows.csv").unlink()
    outcome = invoke(main, "plan", "poset.json", "--epsilon", 1, "--out", "out")
    assert (outcome.code, outcome.err) == (0, "Saved in out.\n")
    assert "Laplace" in outcome.out and "better" not in outcome.out
    data = json.loads(Path("out/plan.json").read_text())["data"]
    assert data["squared_errors"]["poset"] == pytest.approx(55 / 4, rel=0.05)
    assert Path("out/plan.png").read_bytes().startswith(b"\x89PNG")


def test_plan_says_when_another_mechanism_is_better():
    plan = "plan", "poset.json", "--epsilon", 1, "--neighbours", "replace"
    assert "(ℓ∞) would do better" in invoke(main, *plan, "--mechanism", "poset").out
    assert json.loads(invoke(main, *plan, "--json").out)["data"]["chosen"] == "linf"
    assert "better" not in invoke(main, *plan).out


def test_release_stores_what_it_prints(seeded):
    outcome = invoke(main, *RELEASE, "--json", "--out", "out")
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out == Path("out/release.json").read_text()
    data = json.loads(outcome.out)["data"]
    assert [row["count"] for row in data["counts"]] == pytest.approx([3959, 1320, 0], abs=40)
    assert (data["epsilon"], data["neighbours"]) == (0.5, "add_remove")
    assert "\n'=vapes," in Path("out/release.csv").read_text()
    assert {file.name for file in Path().rglob("*.*")} == {
        *("poset.json", "rows.csv", "release.json", "release.csv", "release.png"),
        ".offprints.json",
    }
    invoke(main, *RELEASE, "--out", "out").assert_refused("--overwrite")
    assert outcome.out == Path("out/release.json").read_text()


NEIGHBOURS = {
    "valid": b"z,1,1,1\n",
    "invalid": b"z,0,1,0\n",
    "unreadable": b"z,maybe,\xef\xbf\xbd\0,1e999\n",
    "totals": b"Total,3959,1320,0\n",
    "too many cells": b"z,1,1,1,1\n",
    "open quote": b'z,"1,1,1\n',
    "many rows": b"z,1,1,1\n" * 500,
    "no id": b",1,1,1\n",
}


def everything_out(out):
    printed = invoke(main, *RELEASE, "--no-strict")
    outcome = invoke(main, *RELEASE, "--no-strict", "--json", "--out", out)
    files = {file.name: file.read_bytes() for file in Path(out).iterdir()}
    # The run's key is drawn at random.
    files[".offprints.json"] = re.sub(rb'"run": "\w+"', b"", files[".offprints.json"])
    return printed, outcome, files


@pytest.mark.parametrize("row", NEIGHBOURS)
def test_neighbours_differ_only_through_the_noisy_counts(row, monkeypatch):
    """If the noise makes up for the added person, not one byte of any output differs."""
    monkeypatch.setattr(
        "offprints.poset_knorm._method.noise.rounded_noise", lambda *_: [3, -2, 5, 7]
    )
    before = everything_out("before")
    assert not re.search("7,?919|3,?959|1,?320", str(before[:2]))
    Path("rows.csv").write_bytes(HEADER.encode() + NEIGHBOURS[row] + ROWS.encode())
    added = {
        "valid": [1] * 4,
        "many rows": [1] * 4,
        "invalid": [1, 1, 0, 1],
        "unreadable": [0, 0, 0, 1],
    }
    noise = np.subtract([3, -2, 5, 7], added.get(row, 0)).tolist()
    monkeypatch.setattr("offprints.poset_knorm._method.noise.rounded_noise", lambda *_: noise)
    assert everything_out("after") == before
    assert "created" not in before[1].out


@pytest.mark.parametrize("header", ["a,b,c,d\n", "id,smokes,dialy,=vapes\n"])
def test_a_wrong_header_gives_one_error_whatever_the_rows(header):
    outcomes = []
    for rows in (
        "",
        ROWS,
        "secret,smokes,0,0\n",
        HEADER,
        HEADER.replace(",", "|").replace("id", "1,2|3"),
    ):
        Path("rows.csv").write_text(header + rows)
        outcomes.append(invoke(main, *RELEASE))
    outcomes[0].assert_refused("no column 'daily'" if "id" in header else "no column 'smokes'")
    assert outcomes == outcomes[:1] * 5


def test_a_file_without_a_header_shows_no_cell():
    Path("rows.csv").write_text("secret,1,0,0\n")
    outcome = invoke(main, *RELEASE)
    outcome.assert_refused("no column")
    assert "secret" not in outcome.err


def test_another_encoding_is_refused_without_a_cell_or_a_line():
    outcomes = []
    for rows in (f"secrète,1,0,0\n{ROWS}", f"{ROWS}secrète,1,0,0\n"):
        Path("rows.csv").write_text(HEADER + rows, "cp1252")
        outcomes.append(invoke(main, *RELEASE))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0].err == "error: rows.csv: this is not UTF-8 text. Save it as UTF-8.\n"
    assert "0xe8" not in invoke(main, *RELEASE, "--debug").err


def test_strict_is_the_way_to_see_a_bad_row():
    Path("rows.csv").write_text(f"{HEADER}z,0,1,0\n")
    assert invoke(main, *RELEASE).code == 0
    invoke(main, *RELEASE[:-2], "--strict").assert_refused("rows.csv, line 2", "'daily' without")
    invoke(main, *RELEASE, "--strict").assert_refused("merged record", "'daily' without")


def test_a_refused_file_leaves_no_release_and_shows_no_cell():
    Path("rows.csv").write_text(f"{HEADER}{ROWS}z,secret,0,0\n")
    outcome = invoke(main, *RELEASE, "--out", "out")
    outcome.assert_refused("line 7921", "'smokes'", "`yes` and `no`")
    assert "secret" not in outcome.err + invoke(main, *RELEASE, "--debug").err
    assert not list(Path().glob("out/release*"))


def test_groups_are_printed_and_stored():
    sections = {"elements": ["smokes"], "columns": {"region": {"groups": ["n", "s", "=w"]}}}
    Path("poset.json").write_text(json.dumps(sections))
    Path("rows.csv").write_text("region,smokes\nN,1\nn,0\ns,1\n")
    release = "release", "poset.json", "rows.csv", "--epsilon", 1e9
    outcome = invoke(main, *release, "--by", "region", "--out", "out")
    assert outcome.code == 0 and "spent once" in outcome.out and "region: =w" in outcome.out
    data = json.loads(Path("out/release.json").read_text())["data"]
    found = [(g["group"], g["counts"][0]["count"], g["total"]) for g in data["groups"]]
    assert (data["by"], found) == ("region", [("n", 1, 2), ("s", 1, 1), ("=w", 0, 0)])
    assert Path("out/release.csv").read_text("utf-8-sig").splitlines()[::3] == [
        "group,element,count,low,high,consistent",
        "'=w,smokes,0,0,0,0",
    ]
    assert Path("out/release.png").read_bytes().startswith(b"\x89PNG")
    invoke(main, *release, "--by", "smokes").assert_refused("`groups`", "public")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("plan poset.json --epsilon 0", "`epsilon` is 0"),
        ("plan poset.json --epsilon nan", "`epsilon` is nan"),
        ("plan poset.json --epsilon -1", "`epsilon` is -1"),
        ("plan poset.json", "--epsilon"),
        ("plan poset.json --epsilon 1 --out rows.csv", "is a file"),
        ("plan rows.csv --epsilon 1", "no column 'element'"),
        ("release poset.json nowhere.csv --epsilon 1", "no such file"),
        ("release poset.json poset.json --epsilon 1", "CSV or TSV"),
        ("release poset.json rows.csv --epsilon 1 --seed 1", "--seed"),
        ("release poset.json rows.csv --epsilon 1 --sampler insertion", "insertion"),
        ("audit poset.json --epsilon 2", "only matters"),
        ("audit poset.json --noise rows.csv --seed 1", "its own draws"),
    ],
)
def test_bad_arguments_get_one_line(arguments, words):
    invoke(main, *arguments.split()).assert_refused(words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"skip_logic": {"a": "b", "b": "a"}}', "cycle: 'b' implies 'a' implies 'b'"),
        ('{"skip_logic": {"a": "b", "a": "c"}}', "twice"),
        ('{"skip_logic": {"a": {"b": 1}}}', "no name"),
        ('{"elemnts": []}', "'elemnts' is unknown"),
        ('{"elements": "a"}', "Give a list"),
        ('{"elements": ["a"], "version": 3}', "Upgrade"),
        ('{"elements": ["a"], "columns": {"a": ["x"]}}', "names with a value"),
        ('{"elements": ["a"], "columns": {"a": {"true": ["x"]}}}', "'true' is unknown"),
        ('{"elements": ["a"], "columns": {"b": {"yes": ["x"]}}}', "'b' is no column of yes"),
        ('{"elements": ["a"], "columns": {"a": {"per_record": "one"}}}', "has no taxonomy"),
        ('{"elements": ["a"], "yes": ["x"], "no": ["X"]}', "both yes and no"),
        ('{"elements": ["a"], "yes": [""]}', "List words"),
        ('{"taxonomy": {"k": {"a": []}}, "columns": {"k": {"per_record": "1"}}}', "per_record"),
        ('{"taxonomy": {"k": {"a,b": []}}, "columns": {"k": {"separator": ","}}}', "hold no ','"),
        ("[]", "an object"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_poset_file_gets_one_line(text, words):
    Path("poset.json").write_text(text)
    invoke(main, "plan", "poset.json", "--epsilon", 1).assert_refused("poset.json", words)


def test_audit_passes_our_samplers_and_fails_the_papers():
    for sampler, code in (("auto", 0), ("rejection", 0), ("insertion", 1)):
        outcome = invoke(main, "audit", "poset.json", "--sampler", sampler, "--draws", 5000)
        assert (outcome.code, "not ε-private" in outcome.out) == (code, bool(code))


def test_audit_reads_another_programs_noise():
    poset = Poset.load("poset.json")
    noise = Mechanism(poset, epsilon=1).simulate_noise(2000, seed=0)
    for header, code in (("smokes,daily,=vapes", 0), ("daily,smokes,=vapes", 1)):
        np.savetxt("noise.csv", noise, delimiter=",", header=header, comments="")
        assert invoke(main, "audit", "poset.json", "--noise", "noise.csv").code == code


def test_demo(monkeypatch):
    monkeypatch.setattr("offprints.poset_knorm._cli.demo._RELEASES", 400)
    outcome = invoke(main, "demo", "--out", "out")
    data = json.loads(Path("out/demo.json").read_text())["data"]
    assert outcome.code == 0 and data["conclusion"] in outcome.out
    assert data["measured"] == pytest.approx(data["planned"], rel=0.3)
    assert [audit["biased"] for audit in data["audits"]] == [False, True]


def test_help_imports_no_numpy():
    code = "import sys, offprints.poset_knorm._cli.app; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", ["README.md", "MANUAL.md"])
def test_the_examples_print_what_they_show(name, monkeypatch):
    monkeypatch.undo()
    examples = readme_examples(PACKAGE / name)
    assert examples
    for code, shown in examples:
        assert_prints(code, shown)


def test_the_manuals_poset_file_loads():
    (text,) = re.findall(r"```toml\n(.*?)```", (PACKAGE / "MANUAL.md").read_text("utf-8"), re.S)
    Path("poset.toml").write_text(text, encoding="utf-8")
    assert ("retired", "age>=18") in Poset.load("poset.toml").implies
