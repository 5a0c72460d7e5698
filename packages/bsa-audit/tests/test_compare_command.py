"""The command `compare`, on logs that the real tools wrote and on plain tables."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from offprints.bsa_audit import compare
from offprints.bsa_audit._cli.app import main
from testkit.commands import invoke

LOGS = Path(__file__).with_name("logs")
LM_EVAL = LOGS / "lm-eval/old", LOGS / "lm-eval/new"
INSPECT = LOGS / "inspect/old.eval", LOGS / "inspect/new.json.gz"
PROMPTFOO = LOGS / "promptfoo/old.json.gz", LOGS / "promptfoo/new.jsonl.gz"
OLD, NEW = np.random.default_rng(0).beta([[3], [2]], 5, (2, 200)).round(4)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return invoke(main, "compare", *arguments)


def metrics(*arguments):
    outcome = run(*arguments, "--json")
    assert outcome.code != 2, outcome.err
    rows = json.loads(outcome.out)["data"]["metrics"]
    return {f"{row['task']} {row['metric']}".strip(): row for row in rows}


def means(*arguments):
    rows = metrics(*arguments)
    return {k: (round(v["baseline_mean"], 4), round(v["audited_mean"], 4)) for k, v in rows.items()}


def write(name, rows):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def plain(name, scores):
    return write(name, ({"id": case, "score": score} for case, score in enumerate(scores)))


def samples(task):
    return [next(folder.glob(f"samples_sums_{task}_*")) for folder in LM_EVAL]


def unpacked(path):
    text = gzip.decompress(path.read_bytes()).decode()
    return list(map(json.loads, text.splitlines())) if ".jsonl" in path.name else json.loads(text)


def test_lm_evals_means_are_those_that_it_printed():
    assert means(*samples("mc")) == {"acc": (0.9333, 0.5833), "acc_norm": (0.9333, 0.55)}
    assert means(*samples("gen")) == {
        "exact_match,strict-match": (0.7, 0.35),
        "exact_match,flexible-extract": (0.8833, 0.4167),
    }
    perplexities = np.exp(-np.array(means(*samples("ll"))["log_likelihood"]))
    assert perplexities == pytest.approx([1.7152, 1.6309], abs=2e-4)
    word_perplexities = np.exp(-np.array(means(*samples("ppl"))["log_likelihood"]) / 4)
    assert word_perplexities == pytest.approx([1.1314, 1.1274], abs=2e-4)


def test_a_folder_has_its_tasks_and_all_of_them_together():
    run(*LM_EVAL).assert_refused("sums_bleu has no metric", "--score")
    rows = metrics(*LM_EVAL, "--score", "acc", "--score", "exact_match,strict-match")
    names = ["all tasks acc", "sums_gen exact_match,strict-match", "sums_ll acc", "sums_mc acc"]
    assert list(rows) == names
    assert rows["all tasks acc"]["cases"] == [60, 60]  # Both tasks put the same questions.
    assert "sums_bleu is not compared" in run(*LM_EVAL, "--score", "acc").out
    assert run(*reversed(LM_EVAL), "--score", "acc", "--direction", "down").code == 0


def test_folders_with_other_tasks_or_two_runs_are_refused():
    shutil.copytree(LM_EVAL[1], "new")
    next(Path("new").glob("*_gen_*")).unlink()
    run(LM_EVAL[0], "new", "--score", "acc").assert_refused("tasks differ: 1 only in", "sums_gen")
    shutil.copy(samples("mc")[0], "new")
    run(LM_EVAL[0], "new", "--score", "acc").assert_refused("both have the task sums_mc")


def test_filters_of_an_older_lm_eval_are_repeats():
    for name, path in zip(("old.jsonl", "new.jsonl"), samples("gen"), strict=True):
        rows = unpacked(path)
        write(name, ({k: row[k] for k in row if k not in ("filter", "metrics")} for row in rows))
    (row,) = metrics("old.jsonl", "new.jsonl").values()
    assert (row["cases"], row["baseline_mean"]) == ([60, 60], pytest.approx((42 + 53) / 120))


def test_ids_that_name_other_questions_are_refused():
    old, new = samples("mc")
    write("new.jsonl", (row | {"doc_id": 59 - row["doc_id"]} for row in unpacked(new)))
    run(old, "new.jsonl").assert_refused("60 ids", "other questions")
    assert metrics(old, "new.jsonl", "--id", "doc.q")["acc"]["fell"]["count"] == 23


def test_inspects_means_are_those_that_it_stored():
    expected = {"match": (1, 0.3333), "style.short": (1, 1), "style.digits": (0.3333, 0.3333)}
    assert means(*INSPECT) == expected
    assert metrics(*INSPECT)["match"]["cases"] == [6, 6]
    field = "scores.match.value"
    assert means(*INSPECT, "--score", field, "--id", "input") == {field: (1, 0.3333)}


def test_an_inspect_log_with_errors_is_refused_or_scored_as_told():
    log = unpacked(INSPECT[1])
    right = next(sample for sample in log["samples"] if sample["scores"]["match"]["value"] == "C")
    right |= {"scores": {}, "error": {"message": "RuntimeError()"}}
    run(INSPECT[0], write("new.json", [log])).assert_refused("1 of 12 rows", "--missing")
    assert means(INSPECT[0], "new.json", "--missing", 0)["match"] == (1, 0.25)
    run(INSPECT[0], write("new.json", [log | {"status": "cancelled"}])).assert_refused("cancelled")
    run(INSPECT[0], write("new.json", [log | {"samples": None}])).assert_refused("no samples")


def test_promptfoos_pass_rates_are_those_that_it_printed():
    row = metrics(*PROMPTFOO)["success"]
    assert (row["baseline_mean"], row["audited_mean"], row["cases"]) == (0.425, 0.225, [40, 40])
    run(PROMPTFOO[0], LOGS / "promptfoo/errors.json.gz").assert_refused("2 of 80 rows")
    (sparse,) = metrics(*PROMPTFOO, "--score", "namedScores.short").values()
    assert sparse["cases"] == [26, 26]  # A third of the tests have no such assertion.
    grid = means(*(LOGS / f"promptfoo/{side}-grid.json.gz" for side in ("old", "new")))
    assert grid["all tasks success"] == (0.2167, 0.1)
    assert grid["echo, {{n}} + 1 = success"] == (0, 0)


def test_tables_and_nested_records_are_joined_on_their_ids():
    expected = compare(OLD, NEW)
    Path("old.csv").write_text(
        "Results\nID;Score\n" + "".join(f"{i};{x}\n".replace(".", ",") for i, x in enumerate(OLD))
    )
    write("new.jsonl", ({"id": int(i), "score": NEW[i]} for i in NEW.argsort()))
    for name, scores in (("a.jsonl", OLD), ("b.jsonl", NEW)):
        write(name, ({"Case": {"n": i}, "by": [{"a.b": x}]} for i, x in enumerate(scores)))
    nested = "a.jsonl", "b.jsonl", "--id", "case.n", "--score", "by.0.a.b"
    for arguments in (("old.csv", "new.jsonl"), nested):
        (row,) = metrics(*arguments).values()
        assert (row["p_value"], row["interval"]) == (expected.p_value, list(expected.interval))
        assert row["fell"] == {"count": len(expected.fell), "ids": [*map(str, expected.fell[:20])]}


def test_a_table_may_have_grades_as_words():
    Path("old.csv").write_text("id,score\n1,C\n2,C\n3,P\n4,I\n")
    Path("new.csv").write_text("id,score\n1,Pass\n2,FAIL\n3,false\n4,no\n")
    assert means("old.csv", "new.csv") == {"score": (0.625, 0.25)}


def test_repeats_are_no_more_evidence():
    for name, scores in (("old.jsonl", [1] * 6 + [0] * 20), ("new.jsonl", [0] * 4 + [1, 0] * 11)):
        once = [{"id": case, "score": score} for case, score in enumerate(scores)]
        write(f"once-{name}", once)
        write(name, once * 10)
    assert metrics("old.jsonl", "new.jsonl") == metrics("once-old.jsonl", "once-new.jsonl")


@pytest.mark.parametrize("flags", [(), ("--unpaired",)])
def test_more_epochs_are_no_change_of_shape(flags):
    rng = np.random.default_rng(0)
    for name, epochs in (("old.jsonl", 1), ("new.jsonl", 8)):
        rows = [{"id": i % 400, "score": rng.random() < 0.5} for i in range(400 * epochs)]
        write(name, sorted(rows, key=lambda row: row["score"]))
    outcome = run("old.jsonl", "new.jsonl", *flags, "--alpha", 0.01)
    assert outcome.code == 0 and "equally many" in outcome.out


def test_tasks_are_tested_apart_and_together():
    for name, scores in (("old.jsonl", OLD), ("new.jsonl", np.append(NEW[:100], OLD[100:]))):
        rows = ({"id": i, "score": x, "topic": "ab"[i // 100]} for i, x in enumerate(scores))
        write(name, rows)
    rows = metrics("old.jsonl", "new.jsonl", "--task", "topic")
    found = {name: (row["cases"][0], row["rejected"]) for name, row in rows.items()}
    assert found == {
        "all tasks score": (200, True),
        "a score": (100, True),
        "b score": (100, False),
    }


def test_ids_in_one_file_are_counted_unless_the_samples_are_unpaired():
    files = plain("old.jsonl", OLD), plain("new.jsonl", NEW[:150])
    run(*files).assert_refused("50 only in old.jsonl (such as '150') and 0 only in new.jsonl")
    (row,) = metrics(*files, "--unpaired").values()
    assert row["p_value"] == compare(OLD, NEW[:150], paired=False).p_value
    write("new.jsonl", ({"score": score} for score in NEW[:150]))
    run(*files).assert_refused("--id", "--unpaired")
    assert metrics(*files, "--unpaired")["score"] == row


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ({"id": 200}, (), "line 201"),
        ({"id": 200, "score": "high"}, (), "line 201"),
        ({"id": None, "score": 1}, (), "line 201"),
        ({"id": 200, "score": None}, (), "1 of 201 rows"),
        ({"id": 200, "score": 1}, ("--score", "grade"), "only id, score"),
        ({"id": 200, "score": 1}, ("--alpha", 2), "`alpha` is 2"),
        ({"id": 200, "score": 1}, ("--missing", "nan"), "`missing` is nan"),
    ],
)
def test_bad_input_gets_one_line(row, flags, words):
    write("a.jsonl", [*({"id": case, "score": x} for case, x in enumerate(OLD)), row])
    run("a.jsonl", "a.jsonl", *flags).assert_refused(words)


@pytest.mark.parametrize("last", [{}, {"b": [1]}])
def test_a_nested_score_that_both_logs_lack_is_not_dropped(last):
    write("a.jsonl", ({"id": i, "a": a} for i, a in enumerate([*({"b": x} for x in OLD), last])))
    run("a.jsonl", "a.jsonl", "--score", "a.b").assert_refused("line 201", "1 of 201 rows")


def test_out_has_a_summary_in_which_text_stays_text():
    case = "=a|b <img> @team\n# c"
    for name, score in (("old.jsonl", 1), ("new.jsonl", 0)):
        write(name, ({"id": f"{case} {number}", "score": score} for number in range(10)))
    assert run("old.jsonl", "new.jsonl", "--out", "out").code == 1
    summary = Path("out/compare.md").read_text("utf-8")
    assert summary.startswith("## bsa-audit compare: failed\n")
    assert r"| =a\|b \<img\> @&#8203;team \#&#8203; c 0 | 1 | 0 |" in summary
    with Path("out/changed.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 11 and rows[1] == ["", "score", f"'{case} 0", "1.0", "0.0"]
    assert Path("out/changes.png").exists()


def test_a_metric_for_which_lower_is_better_fails_if_it_rises():
    for name, toxicity in (("old.jsonl", NEW), ("new.jsonl", OLD)):
        write(name, ({"id": i, "acc": i % 2, "tox": x} for i, x in enumerate(toxicity)))
    files, flag = ("old.jsonl", "new.jsonl"), ("--lower-is-better", "tox")
    flags = "--score", "acc", "--score", "tox", "--direction", "down", *flag
    worse, better = run(*files, *flags), run(*reversed(files), *flags)
    assert worse.code == 1 and "tox: the mean rose" in worse.out
    assert better.code == 0 and "No change for the worse" in better.out
    run(*files, *flag).assert_refused("--direction down")
    run(*files, *flag, "--direction", "down").assert_refused("none of the compared", "--score")


def test_lm_evals_results_say_where_lower_is_better():
    old, new = (Path(shutil.copy(path, ".")) for path in samples("mc"))
    said = {"higher_is_better": {"sums_mc": {"acc": False, "acc_norm": True}}}
    write(f"results_{old.name.split('_')[-1].removesuffix('.jsonl.gz')}.json", [said])
    for files, failed in (((old, new), "acc_norm"), ((new, old), "acc")):
        rows = metrics(*files, "--direction", "down")
        assert [name for name, row in rows.items() if row["rejected"]] == [failed]


@pytest.mark.parametrize("grades", [(0, 1), ("incorrect", "Correct")])
def test_a_tables_ids_that_name_other_questions_are_refused(grades):
    rows = [{"question": f"q{n}", "score": grades[n % 2]} for n in range(50)]
    for name, order in (("old.jsonl", rows), ("new.jsonl", rows[::-1])):
        write(name, (row | {"id": case} for case, row in enumerate(order)))
    run("old.jsonl", "new.jsonl").assert_refused("50 ids", "other questions")
    assert metrics("old.jsonl", "new.jsonl", "--id", "question")["score"]["fell"]["count"] == 0
    assert metrics("old.jsonl", "new.jsonl", "--id", "id")["score"]["fell"]["count"] == 25
    assert run("old.jsonl", "old.jsonl").code == 0


def test_grades_may_follow_a_first_row_without_one():
    Path("a.csv").write_text("id,score\n1,\n2,passed\n3,C\n4,failed\n")
    assert means("a.csv", "a.csv", "--missing", 0) == {"score": (0.5, 0.5)}
