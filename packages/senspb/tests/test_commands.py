"""The commands, the solver's own process, the OPB file and the README."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ortools.sat.python import cp_model

from offprints.senspb import Domain, Solver, check, export
from offprints.senspb._adapters import solver_process
from offprints.senspb._cli import demo
from offprints.senspb._cli.app import main
from offprints.senspb._method import audit
from testkit.commands import assert_prints, invoke, readme_examples

COLUMNS = ["age", "Net Income", "zone_a", "zone_b"]


@pytest.fixture
def model(kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, labels = kit.data(1)
    frame = pd.DataFrame(rows, columns=COLUMNS)
    frame["Net Income"] += 0.5
    frame["zone_a"], frame["zone_b"] = 1 * (rows[:, 2] < 2), 1 * (rows[:, 2] >= 2)
    frame.assign(label=labels).to_csv("rows.csv", index=False, sep=";", decimal=",")
    (model := kit.fit("xgb").fit(frame, labels)).save_model("model.json")
    return model


@pytest.fixture
def hard(kit, tmp_path):
    """A subset sum of 40 even numbers with an odd target, which no solver here can refute."""
    sizes = 2 * np.random.default_rng(0).integers(1000, 2000, 40) / 64
    total = sizes.sum() * 32 // 2 * 2 / 64 + 1 / 64
    stumps = [(index + 1, 1, 0, size) for index, size in enumerate(sizes)]
    return kit.stumps(tmp_path / "hard.json", [(0, 1, -total - 1 / 256, -total + 1 / 256), *stumps])


def run(command, *flags):
    return invoke(main, command, "model.json", *flags)


def test_check_has_an_exit_code_for_each_verdict(model, hard):
    outcome = run("check", "--feature", "age", "--gap", 0.15, "--out", "out")
    assert outcome.code == 1 and "replayed on XGBoost" in outcome.out and "same" in outcome.out
    stored = json.loads(Path("out/check.json").read_text())["data"]
    found = model.predict_proba(pd.DataFrame(stored["records"]))[:, 1]
    assert found == pytest.approx(stored["probabilities"]) and stored["columns"] == COLUMNS
    outcome = run("check", "--feature", 2, "--gap", 0.05, "--threshold", 0.06, "--allow-missing")
    assert outcome.code == 3
    assert all(words in outcome.out for words in ("threshold 0.06", "or NaN", "0.01 or less"))
    outcome = invoke(main, "check", hard, "--feature", 0, "--gap", 0, "--timeout", 0.5)
    assert outcome.code == 3 and "Unknown" in outcome.out


def test_a_table_gives_the_start_and_the_domain(model):
    flags = ("--data", "rows.csv", "--within-data", "--one-hot", "zone_*", "--bounds", "age=1:")
    data = json.loads(run("check", "--feature", "net income", "--gap", 0, "--json", *flags).out)[
        "data"
    ]
    row = pd.read_csv("rows.csv", sep=";", decimal=",").iloc[data["start"]]
    assert data["decided_by"] == "rows" and row["age"] >= 1
    assert "age from 1; Net Income from 0.5 up to 4.5;" in data["domain"]
    assert "whole numbers: age, zone_a, zone_b; exactly one of zone_a, zone_b" in data["domain"]
    for record in data["records"]:
        assert all(record[name] == row[name] for name in COLUMNS if name != "Net Income")
        assert 0.5 <= record["Net Income"] <= 4.5


def test_an_audit_resumes_and_knows_a_changed_model(model, kit, monkeypatch, in_process):
    found, find = [], audit._find

    def interrupted(verifier, free, *rest):
        found.append(verifier.names(free))
        if len(found) == 3:
            raise KeyboardInterrupt
        return find(verifier, free, *rest)

    monkeypatch.setattr(audit, "_find", interrupted)
    flags = ("--workers", 1, "--out", "out", "--feature", "age,Net Income", "zone_a")
    assert run("audit", *flags).code == 130
    first, second = run("audit", *flags), run("audit", *flags)
    assert first.code == 0 and first.out == second.out and len(found) == 4
    assert "largest gap" in first.out and Path("out/audit.png").exists()
    run("audit", *flags, "--gap", 0.1).assert_refused("--overwrite")
    run("audit", *flags, "--gap", 0.1, "--overwrite")
    model.get_booster()[:3].save_model("model.json")
    run("audit", *flags, "--overwrite")
    assert len(found) == 10


def is_satisfiable(path):
    """By a reader and a solver of its own."""
    header, *lines = Path(path).read_text().splitlines()
    problem, lines = cp_model.CpModel(), [line.split() for line in lines if line[0] != "*"]
    names = {f"x{n + 1}": problem.new_bool_var("") for n in range(int(header.split()[2]))}
    assert len(lines) == int(header.split()[4])
    for *terms, sign, bound, end in lines:
        total = sum(int(w) * names[x] for w, x in zip(terms[::2], terms[1::2], strict=True))
        problem.add(total == int(bound) if sign == "=" else total >= int(bound))
        assert end == ";"
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    return solver.solve(problem) != cp_model.INFEASIBLE


@pytest.mark.parametrize("flags", [(), ("--encoding", "paper"), ("--solver", "cp-sat")], ids=str)
def test_the_opb_file_has_a_solution_only_under_the_true_gap(flags, kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := kit.fit("xgb", 1)).save_model("model.json")
    largest = kit.largest_gap(kit.table(model, [range(5)] * 4), [1])
    for gap in (largest - 1e-4, largest + 1e-4):
        question = "--feature", "f1", "--gap", gap, *flags
        assert run("export", *question, "--out", "q.opb", "--overwrite").code == 0
        assert is_satisfiable("q.opb") == (gap < largest)


@pytest.mark.parametrize("solver", ["cadical", "cp-sat"])
def test_the_solvers_process_answers_goes_on_and_is_ended(solver, kit, hard, monkeypatch):
    children, start = [], subprocess.Popen
    monkeypatch.setattr(
        solver_process.subprocess,
        "Popen",
        lambda *a, **k: children.append(start(*a, **k)) or children[-1],
    )
    model, coarse = kit.fit("xgb", 1), Solver(solver, precision=30, shortcuts=False)
    largest = kit.largest_gap(kit.table(model, [range(5)] * 4), [1])
    loaded = kit.dense(model)
    kit.assert_replays(
        model, check(loaded, [1], gap=largest - 1e-4, solver=coarse), [1], largest - 1e-4
    )
    assert check(loaded, [1], gap=largest + 1e-4, solver=coarse).verdict == "insensitive"
    assert check(hard, [0], gap=0, timeout=0.05, solver=coarse).verdict == "unknown"
    assert len(children) == 3 and all(child.poll() is not None for child in children)


def test_a_solver_that_crashes_proves_nothing(kit, monkeypatch):
    start, crash = subprocess.Popen, [sys.executable, "-c", "raise MemoryError"]
    model = kit.fit("xgb")
    monkeypatch.setattr(
        solver_process.subprocess, "Popen", lambda _, **options: start(crash, **options)
    )
    with pytest.raises(RuntimeError, match="MemoryError"):
        check(model, [0], solver=Solver(shortcuts=False))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--feature", "agee"), ["Did you mean 'age'"]),
        (("--feature", 4), ["from 0 to 3"]),
        (("--difference", 1), ["for a regressor"]),
        (("--threshold", 0.06, "--gap", 0.15), ["gap from 0 to under 0.06"]),
        (("--threshold", 6), ["`threshold` is 6", "above 0 and below 1"]),
        (("--gap", "nan"), ["`gap` is nan"]),
        (("--classes", 0, 7), ["two of (0, 1)"]),
        (("--bounds", "age=3"), ["age=18:90"]),
        (("--bounds", "age=3:1"), ["least, greatest"]),
        (("--bounds", "age=0.2:0.8", "--integers", "age"), ["No value of 'age'"]),
        (("--one-hot", "zone_*", "age,zone_b"), ["'zone_b' is in two"]),
        (("--within-data",), ["--data"]),
        (("--data", "bad.csv"), ["bad.csv, line 2", "'old'"]),
        (("--out", "rows.csv"), ["is a file"]),
    ],
    ids=str,
)
def test_bad_input_is_one_line(flags, words, model):
    Path("bad.csv").write_text("age,net income,zone_a,zone_b\nold,1,0,1\n")
    feature = () if "--feature" in flags else ("--feature", "age")
    run("check", *feature, *flags).assert_refused(*words)


def test_bad_arguments_are_named(kit, tmp_path):
    binary, three = kit.fit("boosting"), kit.fit("xgb", classes=3)
    for model, features, options, message in [
        (binary, [], {}, "`features` is empty"),
        (binary, [True], {}, "no feature True"),
        (binary, [0], {"allow_missing": True}, "refuses NaN"),
        (binary, [0], {"timeout": 0}, "`timeout` is 0"),
        (binary, [0], {"rows": np.zeros((2, 3))}, r"Give \(rows, 4\)"),
        (binary, [0], {"solver": "cp-sat"}, "Give a `Solver"),
        (three, [0], {"threshold": 0.3}, "Leave out `threshold`"),
    ]:
        with pytest.raises(ValueError, match=message):
            check(model, features, **options)
    with pytest.raises(ValueError, match="list of lists"):
        Domain(one_hot=["f0", "f1"])
    with pytest.raises(ValueError, match="Name them in `classes`"):
        export(three, [0], tmp_path / "q.opb")


def test_nothing_heavy_is_imported_for_help_and_no_library_for_a_check():
    code = """import sys, offprints.senspb._cli.app
assert "numba" not in sys.modules
import offprints.senspb._cli.inputs, offprints.senspb._cli.commands
assert not {"torch", "sklearn", "xgboost", "lightgbm", "pandas"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_demo_agrees_with_its_control(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "audit", lambda *a, **k: audit.audit(*a, **k | {"tolerance": 1}))
    data = json.loads(invoke(main, "demo", "--json", "--out", tmp_path).out)["data"]
    verdicts = {row["features"][0]: row["verdict"] for row in data["findings"]}
    assert all(verdicts[name] == "sensitive" for name, n in data["flips_by_trying"].items() if n)
    assert len(verdicts) == 8 and (tmp_path / "demo.png").exists()


@pytest.mark.parametrize(
    ("code", "shown"), readme_examples(Path(__file__).parents[1] / "README.md")
)
def test_the_readme_prints_what_it_shows(code, shown):
    assert_prints(code, shown)


def test_rows_that_are_not_utf8_are_refused(model):
    Path("old.csv").write_text("age,net income,zone_a,zone_b,city\n1,1,0,1,Köln\n", "cp1252")
    run("check", "--feature", "age", "--data", "old.csv").assert_refused("line 2", "UTF-8")


def test_a_title_and_a_row_of_totals_are_no_rows(model):
    rows = [f"row {age},{age},1.5,0,1" for age in range(1, 7)]
    lines = ["Applicants in May,,,,", "name,age,net income,zone_a,zone_b", *rows, "Total,21,9,0,6"]
    Path("totals.csv").write_text("\n".join(lines))
    outcome = run("check", "--feature", "age", "--data", "totals.csv", "--within-data", "--json")
    assert "age from 1 up to 6;" in json.loads(outcome.out)["data"]["domain"]


@pytest.mark.parametrize("options", [{"tolerance": True}, {"tolerance": 0}, {"workers": 1.5}])
def test_bad_limits_of_an_audit_are_named(kit, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        audit.audit(kit.fit("xgb"), **options)
