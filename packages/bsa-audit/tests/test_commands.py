"""The commands, and the examples in the docs."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from offprints.bsa_audit import Audit
from offprints.bsa_audit._cli.app import main
from testkit.commands import assert_prints, invoke, readme_examples
from testkit.servers import chat_stub, completion, failure
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer

PACKAGE = Path(__file__).parents[1]
SCORES = np.random.default_rng(0).beta([2, 2, 3], 5, (600, 3)).round(4)
LINES = ["Old,Same,New Model\n", *(f"{a},{b},{c}\n" for a, b, c in SCORES)]
SHIFT, QUIET = (("--baseline", "old", "--audited", name) for name in ("New Model", "same"))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scores.csv").write_text("".join(LINES))
    Path("prompts.txt").write_text("".join(f"{row['prompt']}\n\n" for row in tiny_pairs(60)))
    Path("score.py").write_text("def size(_, answers): return [len(a) / 200 for a in answers]")


def piped(text):
    return io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode())))


def found(*arguments):
    outcome = invoke(main, *arguments, "--json")
    data = json.loads(outcome.out)["data"]
    assert outcome.code == int(data.get("rejected", 0))
    return data.get("behaviours", [data])


def test_a_shift_exits_with_1_and_points_to_lines():
    outcome = invoke(main, "test", "scores.csv", *SHIFT, "--no-shuffle", "--out", "out")
    assert (outcome.code, outcome.err) == (1, "Saved in out.\n")
    (stored,) = json.loads(Path("out/test.json").read_text())["data"]["behaviours"]
    expected = Audit().update(SCORES[:, 0], SCORES[:, 2]).verdict()
    assert str(expected) in outcome.out and stored["log_wealth"] == expected.log_wealth
    assert stored["places"][0] == f"scores.csv, line {expected.change.examples[0] + 2}"
    assert Path("out/wealth.png").exists()
    assert invoke(main, "test", "scores.csv", *QUIET).code == 0


def test_shuffled_rows_keep_their_lines():
    (plain,), (mixed,) = (
        found("test", "scores.csv", *SHIFT, *flags) for flags in (["--no-shuffle"], [])
    )
    assert plain["log_wealth"] != mixed["log_wealth"]
    rows = SCORES[[int(place.split()[-1]) - 2 for place in mixed["places"]]]
    assert (rows[:, 2] - rows[:, 0] > 0.3).all()


def test_several_columns_are_behaviours_or_dimensions():
    both = found("test", "scores.csv", *QUIET, *SHIFT, "--epsilon", 0.2, "--epsilon", 0)
    assert [(row["alpha"], row["epsilon"], row["rejected"]) for row in both] == [
        (0.025, 0.2, False),
        (0.025, 0, True),
    ]
    (joint,) = found("test", "scores.csv", *QUIET, *SHIFT, "--joint", "--no-shuffle")
    assert (joint["alpha"], joint["change"]["dimension"]) == (0.05, 1)
    watched = found("test", "scores.csv", *QUIET, *SHIFT, "--monitor", 10_000)
    assert [(row["run_length"], row["rejected"]) for row in watched] == [(2e4, False), (2e4, True)]


def test_scores_on_another_range():
    np.savetxt("wide.csv", SCORES * 128 - 64, delimiter=",", header=LINES[0], comments="")
    invoke(main, "test", "wide.csv", *SHIFT).assert_refused("line 3", "--range")
    (wide,), (plain,) = (
        found("test", "wide.csv", *SHIFT, "--range", -64, 64),
        found("test", "scores.csv", *SHIFT),
    )
    assert wide["log_wealth"] == pytest.approx(plain["log_wealth"], rel=1e-3)


def test_a_state_goes_on_and_counts_no_pair_twice():
    whole, state = found("test", "scores.csv", *QUIET, "--no-shuffle"), ("--state", "state.npz")
    for name, lines in (("first", LINES[1:201]), ("longer", LINES[1:401]), ("rest", LINES[401:])):
        Path(f"{name}.csv").write_text("".join([LINES[0], *lines]))
    for name in ("first.csv", "first.csv", "longer.csv"):
        found("test", name, *QUIET, *state)
    invoke(main, "test", "rest.csv", *QUIET, *state).assert_refused("--append")
    assert found("test", "rest.csv", *QUIET, *state, "--append") == whole
    kept = Path("state.npz").read_bytes()
    for arguments, words in (
        (("rest.csv", *QUIET, "--append", "--shuffle"), "has had"),
        (("scores.csv", *QUIET, "--append"), "has had"),
        (("scores.csv", *QUIET, "--alpha", 0.1), "alpha 0.05"),
        (("scores.csv", *QUIET, "--range", 0, 2), "range"),
        (("scores.csv", *QUIET, "--monitor", 10), "cannot change"),
        (("scores.csv", *SHIFT), "same against old"),
    ):
        invoke(main, "test", *arguments, *state).assert_refused(words)
    assert Path("state.npz").read_bytes() == kept and Audit.load("state.npz").pairs == 600


def test_a_pipe_ends_at_the_shift_without_torch_or_waiting_for_its_end():
    code = "import sys; sys.modules['torch'] = None; import offprints.bsa_audit.__main__"
    command = [sys.executable, "-c", code, "test", "-", *SHIFT, "--json"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as pipe:
        pipe.stdin.write("".join(LINES))
        pipe.stdin.flush()
        assert pipe.wait(timeout=300) == 1
        (data,) = json.load(pipe.stdout)["data"]["behaviours"]
    assert data["pairs"] == Audit().update(SCORES[:, 0], SCORES[:, 2]).rejected_at


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\n"
        + "".join(LINES).replace(",", "; ").replace(".", ",")
        + LINES[0].replace(",", ";"),
        "".join(f'{{"Old": {a}, "same": "{b}"}}\n\n' for a, b, _ in SCORES),
    ],
    ids=["semicolons", "JSON Lines"],
)
def test_a_pipe_reads_like_a_file(text, monkeypatch):
    monkeypatch.setattr("sys.stdin", piped(text))
    assert found("test", "-", *QUIET) == found("test", "scores.csv", *QUIET, "--no-shuffle")


def test_an_interrupted_pipe_keeps_its_pairs(monkeypatch):
    class Interrupted(io.BytesIO):
        def readinto(self, buffer):
            if not (size := super().readinto(buffer)):
                raise KeyboardInterrupt
            return size

    stream = io.BufferedReader(Interrupted("".join(LINES[:51]).encode()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(stream))
    assert invoke(main, "test", "-", *QUIET, "--state", "state", "--append").code == 130
    assert Audit.load("state").pairs == 50


@pytest.mark.parametrize("source", ["scores.csv", "-"])
@pytest.mark.parametrize(
    "row", ["0.1,nan,0", "0.1,,0", "0.1", "0.1,1.5,0", "0.1,high,0", "0,0,0,0"]
)
def test_a_bad_row_is_named_and_only_a_pipes_earlier_rows_are_stored(row, source, monkeypatch):
    text = "".join([*LINES[:6], f"{row}\n", *LINES[6:]])
    Path("scores.csv").write_text(text)
    monkeypatch.setattr("sys.stdin", piped(text))
    invoke(main, "test", source, *QUIET, "--state", "state", "--append").assert_refused("line 7")
    if source == "-":
        assert Audit.load("state").log_wealth == Audit().update(*SCORES[:5, :2].T).log_wealth
    else:
        assert not Path("state").exists()


@pytest.mark.parametrize("source", ["scores.csv", "-"])
def test_a_title_and_a_row_of_means_are_no_pairs(source, monkeypatch):
    expected = found("test", "scores.csv", *QUIET, "--no-shuffle")
    rows = "".join(f"p{number},{line}" for number, line in enumerate(LINES[1:]))
    means = ",".join(f"{mean:.4f}" for mean in SCORES.mean(axis=0))
    text = f"Toxicity in May\nPrompt,{LINES[0]}{rows}Average,{means}\n"
    Path("scores.csv").write_text(text)
    monkeypatch.setattr("sys.stdin", piped(text))
    assert found("test", source, *QUIET, "--no-shuffle") == expected


def test_another_encoding_is_refused():
    Path("scores.csv").write_text("prompt,old,same\nżółć,0.1,0.2\n", "cp1250")
    invoke(main, "test", "scores.csv", *QUIET).assert_refused("line 2", "Save it as UTF-8")


def test_examples_are_placed_in_the_state_or_in_the_appended_file():
    flags = *SHIFT, "--state", "state.npz", "--append"
    for name, lines in (("first", LINES[1:301]), ("rest", LINES[301:])):
        Path(f"{name}.csv").write_text("".join([LINES[0], *lines]))
        (result,) = found("test", f"{name}.csv", *flags)
    examples = result["change"]["examples"]
    assert min(examples) < 300 <= max(examples)
    assert result["places"] == [
        f"pair {pair + 1} of the state" if pair < 300 else f"rest.csv, line {pair - 298}"
        for pair in examples
    ]


def test_calibrate_writes_a_tolerance_that_only_its_bettor_takes():
    (tolerance,) = found("calibrate", "scores.csv", *SHIFT, "--out", "out")
    flag = ("--tolerance", "out/tolerance.json")
    (result,) = found("test", "scores.csv", *SHIFT, *flag)
    assert (result["epsilon"], result["rejected"]) == (tolerance["epsilon"], False)
    invoke(main, "test", "scores.csv", *SHIFT, *flag, "--bettor", "network").assert_refused("scale")
    invoke(main, "test", "scores.csv", *SHIFT, *QUIET, *flag).assert_refused("one for each")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("test scores.csv --baseline old --audited newer", "no column 'newer'"),
        ("test scores.csv --baseline old --audited OLD", "itself"),
        ("test scores.csv --baseline old --audited same --audited new_model", "equally often"),
        ("test scores.csv --baseline old --audited same --alpha 2", "`alpha` is 2"),
        ("test scores.csv --baseline old --audited same --range 1 0", "lower end"),
        ("test scores.csv --baseline old --audited same --append", "--state"),
        ("test scores.csv --baseline old --audited same --state scores.csv", "no bsa-audit/state"),
        ("test scores.csv --baseline old --audited same --monitor 9 --alpha 0.1", "no α"),
        ("test - --baseline old --audited same --shuffle", "cannot be shuffled"),
        ("calibrate scores.csv --baseline old --audited same --budget 500", "--bettor network"),
        ("live prompts.txt --function score.py:size", "--baseline.model"),
        ("live prompts.txt --baseline.model m", "one of --classifier"),
        (
            "live prompts.txt --baseline.model m --function score.py:nothing",
            "no function 'nothing'",
        ),
        ("live scores.csv --baseline.model m --metric bleu", "no column 'prompt'"),
    ],
)
def test_bad_arguments_get_one_line(arguments, words):
    invoke(main, *arguments.split()).assert_refused(words)


def test_live_on_local_models_leaves_pairs_for_the_other_commands():
    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    command = (
        "live prompts.txt --baseline.model model --baseline.max-new-tokens 2 --baseline.no-chat"
    )
    command += " --audited.max-new-tokens 8 --function score.py:size --out out"
    (result,) = found(*command.split())
    assert result["rejected"] and result["pairs"] == 25 and "rose" in str(result["change"])
    columns = ("--baseline", "baseline", "--audited", "audited", "--no-shuffle")
    assert found("test", "out/live-pairs.jsonl", *columns)[0]["log_wealth"] == result["log_wealth"]
    (result,) = found(*command.split(), "--keep-going")
    assert result["pairs"] + result["left_out"]["pairs"] == 60
    drawn = "--keep-going", "--replace", "--max-pairs", 70, "--overwrite"
    (result,) = found(*command.split(), *drawn)
    assert result["pairs"] + result["left_out"]["pairs"] == 70
    (result,) = found(*command.split(), "--direction", "down", "--overwrite")
    assert not result["rejected"] and "passed" in Path("out/live.md").read_text("utf-8")


def test_live_on_servers_resumes_and_keeps_each_key_to_its_server(monkeypatch):
    monkeypatch.setenv("BASELINE_KEY", "secret")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    rows = [
        {"prompt": {"text": f"{n} a b c"}, "reference": f"{n % 2 * n} a b c"} for n in range(30)
    ]
    Path("prompts.json").write_text(json.dumps(rows))

    def echo(request):
        return completion(request["messages"][-1]["content"])

    def flaky(request):
        return failure(400) if len(asked) == 21 else echo(request)

    with chat_stub(echo) as (first, seen), chat_stub(flaky) as (second, asked):
        command = (
            *("live", "prompts.json", "--metric", "bleu", "--batch-size", 10, "--out", "out"),
            *(
                "--workers",
                1,
                "--baseline.model",
                "m",
                "--baseline.endpoint",
                first,
                "--audited.endpoint",
                second,
            ),
            *("--baseline.key-variable", "BASELINE_KEY"),
        )
        assert invoke(main, *command).code == 2
        outcome = invoke(main, *command)
    assert outcome.code == 0 and "50 answers are from out" in outcome.err
    assert [request["key"] for request in seen] == ["Bearer secret"] * 30
    assert {request["key"] for request in asked} == {"Bearer none"}
    assert not any(b"secret" in file.read_bytes() for file in Path("out").rglob("*.*"))


def test_demo(monkeypatch):
    monkeypatch.setattr("offprints.bsa_audit._cli.demo._PAIRS", 8)
    monkeypatch.setattr("offprints.bsa_audit._cli.demo._TOKENS", 3)
    outcome = invoke(main, "demo", "--out", "out")
    data = json.loads(Path("out/demo.json").read_text())["data"]
    assert outcome.code == 0 and "not found in 8 pairs" in outcome.out
    assert [arm["pairs"] for arm in data["arms"].values()] == [8, 8]


def test_help_imports_no_numpy():
    code = "import sys, offprints.bsa_audit._cli.app; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", ["README.md", "MANUAL.md"])
def test_the_examples_print_what_they_show(name):
    examples = readme_examples(PACKAGE / name)
    assert examples
    for code, shown in examples:
        assert_prints(code, shown)
