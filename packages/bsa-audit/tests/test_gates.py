"""No pass without evidence, and no stale or lost result."""

import io
import json
import signal
from pathlib import Path

import numpy as np
import pytest

from offprints.bsa_audit import Audit, Monitor, Panel, calibrate, endpoint_model, live_audit
from offprints.bsa_audit._cli.app import app, main
from offprints.bsa_audit._method.mixture import MixtureBettor
from offprints.shared.io.claim import claim_file
from testkit.commands import invoke
from testkit.gates import gate_contract
from testkit.servers import chat_stub, completion, failure
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer

COLUMNS = "--baseline", "old", "--audited", "new"
QUIET = np.random.default_rng(0).random((200, 2))
SCORER = "def size(_, answers): return [len(answer) / 200 for answer in answers]"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(scores):
    return "old,new\n" + "".join(f"{old},{new}\n" for old, new in scores)


def run_test(scores, *flags):
    Path("scores.csv").write_text(table(scores))
    return invoke(main, "test", "scores.csv", *COLUMNS, *flags)


def run_pipe(monkeypatch, text, *flags):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode()))))
    return invoke(main, "test", "-", *COLUMNS, *flags)


def echo(request):
    return completion(request["messages"][-1]["content"])


def live_arguments(url, prompts=30):
    Path("prompts.txt").write_text("".join(f"{'a' * (size + 1)}\n" for size in range(prompts)))
    Path("score.py").write_text(SCORER)
    models = "--baseline.model", "old", "--audited.model", "new", "--baseline.endpoint", url
    return "prompts.txt", *models, "--function", "score.py:size"


def scores_case(case, _):
    scores = {"sound": QUIET, "empty": [], "tiny": [(1, 0)] * 8, "constant": [(1, 1)] * 200}
    Path("scores.csv").write_text(table(scores.get(case, [("high", "low")] * 200)))
    return "scores.csv", *COLUMNS


def logs_case(case, _):
    scores = {"sound": QUIET, "empty": [], "tiny": [(1, 0)] * 5, "constant": [(1, 1)] * 200}
    for side, name in enumerate(("old.csv", "new.csv")):
        rows = enumerate(scores.get(case, [("high", "low")] * 200))
        Path(name).write_text("id,score\n" + "".join(f"{i},{row[side]}\n" for i, row in rows))
    return "old.csv", "new.csv"


def live_case(case, request):
    scripts = {
        "constant": lambda _: completion("No."),
        "unreadable": lambda _: completion(None),
    }
    server = chat_stub(scripts.get(case, echo))
    url, _ = server.__enter__()
    request.addfinalizer(lambda: server.__exit__(None, None, None))
    return live_arguments(url, {"empty": 0, "tiny": 3}.get(case, 30))


test_contract = gate_contract(
    app, main, {"compare": logs_case, "test": scores_case, "live": live_case}
)


@pytest.mark.parametrize(
    "flags", [(), ("--alpha", 1e-6), ("--epsilon", 0.5), ("--monitor", 100_000)], ids=str
)
def test_the_largest_shift_is_undecided_until_it_is_found(flags):
    codes = [run_test([(1, 0)] * count, *flags).code for count in range(1, 90)]
    found_at = codes.index(1) + 1
    assert codes == [3] * (found_at - 1) + [1] * (90 - found_at)
    same = QUIET[:, [0, 0]]
    assert run_test(same[:found_at], *flags).code == 0
    outcome = run_test(same[: found_at - 1], *flags)
    assert outcome.code == 3 and f"Undecided: {found_at - 1} pairs are too few" in outcome.out


def test_the_python_results_are_undecided_too():
    for test in (Audit(), Monitor()):
        assert "0 pairs are too few" in test.undecided
        verdict = test.update([1] * 8, [0] * 8).verdict()
        assert not verdict.rejected and "8 pairs are too few" in verdict.undecided
        with pytest.raises(TypeError, match="undecided"):
            bool(verdict)
        assert test.update([1] * 30, [0] * 30).undecided is None


def test_a_tolerance_that_the_network_can_never_beat_is_undecided():
    assert Audit(bettor="network").update(*QUIET.T).undecided is None
    assert "too few" in Audit(bettor="network", epsilon=0.7).update(*QUIET.T).undecided


def test_one_constant_behaviour_is_enough_to_be_undecided():
    scores = {"varied": QUIET[:, 0], "constant": 0.25 + 1e-8 * QUIET[:, 1]}
    panel = Panel(list(scores)).update(scores, scores)
    assert (panel.rejected, panel.undecided) == ([], ["constant"])
    outcome = run_test([(0, 0)] * 200)
    assert outcome.code == 3 and "all scores of both models are the same" in outcome.out


def test_models_with_one_answer_are_undecided_though_the_scores_vary():
    def silent(prompts):
        return ["No."] * len(prompts)

    def by_prompt(prompts, _):
        return [int(prompt) / 50 for prompt in prompts]

    live_audit(audit := Audit(), silent, silent, list(map(str, range(50))), by_prompt)
    assert "answered every prompt with 'No.'" in audit.undecided


def test_out_replaces_no_input_and_no_other_result():
    Path("test.json").write_text(text := json.dumps([{"old": x, "new": y} for x, y in QUIET]))
    invoke(main, "test", "test.json", *COLUMNS, "--out", ".").assert_refused("is an input")
    assert Path("test.json").read_text() == text
    assert run_test(QUIET, "--out", "out").code == 0
    run_test(QUIET[:100], "--out", "out").assert_refused("--overwrite")
    run_test(QUIET, "--out", "new", "--state", "new/test.json").assert_refused("would replace")


def test_a_growing_log_goes_on_in_one_folder():
    for count in (100, 200):
        assert run_test(QUIET[:count], "--out", "out", "--state", "state.npz").code == 0
    assert json.loads(Path("out/test.json").read_text())["data"]["behaviours"][0]["pairs"] == 200


def test_a_state_that_another_run_holds_is_refused():
    run_test(QUIET[:100], "--state", "state.npz")
    with claim_file(Path("state.npz"), "--state"):
        run_test(QUIET, "--state", "state.npz").assert_refused("in use")
    assert Audit.load("state.npz").pairs == 100


def test_a_pipe_that_ends_on_a_bad_row_leaves_its_result(monkeypatch):
    outcome = run_pipe(monkeypatch, f"{table(QUIET)}0.5,\n", "--out", "out")
    outcome.assert_refused("line 202")
    data = json.loads(Path("out/test.json").read_text())["data"]
    assert data["ended_early"] and data["behaviours"][0]["pairs"] == 200


def test_a_signal_within_an_update_keeps_the_pairs_before_it(monkeypatch):
    bet = MixtureBettor.bet

    def stopped(self, pairs):
        path = bet(self, pairs)
        if len(pairs) == 51:
            signal.raise_signal(signal.SIGTERM)
        return path

    monkeypatch.setattr(MixtureBettor, "bet", stopped)
    assert run_pipe(monkeypatch, table(QUIET), "--state", "state", "--append").code == 130
    assert Audit.load("state").log_wealth == Audit().update(*QUIET[:50].T).log_wealth


def test_a_finished_audit_asks_the_server_again():
    changed = []

    def script(request):
        return completion("a" * 150) if request["model"] in changed else echo(request)

    with chat_stub(script) as (url, _):
        command = "live", *live_arguments(url), "--out", "out"
        assert invoke(main, *command).code == 0
        changed.append("new")
        assert invoke(main, *command).code == 1


def test_an_interrupted_audit_asks_again_where_the_reply_was_empty():
    def script(request):
        if len(seen) <= 3:
            return completion("")
        return failure(400) if len(seen) == 21 else echo(request)

    with chat_stub(script) as (url, seen):
        command = "live", *live_arguments(url), "--batch-size", 10, "--workers", 1, "--out", "out"
        assert invoke(main, *command).code == 2
        assert "17 answers are from out" in invoke(main, *command).err
    assert '_answer": ""' not in Path("out/live-pairs.jsonl").read_text()


def test_a_local_models_answers_are_kept_only_for_the_same_files():
    tiny_model().save_pretrained("model")
    (tokenizer := tiny_tokenizer()).save_pretrained("model")
    Path("prompts.txt").write_text("".join(f"{row['prompt']}\n" for row in tiny_pairs(12)))
    Path("score.py").write_text(SCORER)
    line = "live prompts.txt --baseline.model model --baseline.max-new-tokens 2 --out out"
    command = *line.split(), "--function", "score.py:size", "--overwrite"
    assert ["24 answers" in invoke(main, *command).err for _ in range(2)] == [False, True]
    tokenizer.chat_template += " "
    tokenizer.save_pretrained("model")
    assert "answers are from" not in invoke(main, *command).err


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (failure(400, "exceeds the available context size"), "30 rejected as too long"),
        (completion("", "length", reasoning_content="Hm"), "30 cut off while thinking"),
        (completion("aaa", "length"), "with score-cut-off"),
        (completion(None, refusal="No."), "30 refused"),
    ],
    ids=["rejected", "thinking", "cut off", "refused"],
)
def test_replies_that_are_no_answer_are_counted_and_never_scored(answer, words):
    with chat_stub(lambda r: answer if r["model"] == "new" else echo(r)) as (url, _):
        outcome = invoke(main, "live", *live_arguments(url), "--json", "--out", "out")
    result = json.loads(outcome.out)["data"]
    assert (outcome.code, result["pairs"], result["left_out"]["by_model"]) == (3, 0, [0, 30])
    assert words in result["undecided"]
    assert len(Path("out/replies.jsonl").read_text().splitlines()) == 1 + 60


@pytest.mark.parametrize(("silent_baseline", "is_undecided"), [(False, True), (True, False)])
def test_a_few_missing_answers_pass_only_if_both_models_have_them(silent_baseline, is_undecided):
    def silent(prompts):
        return [prompt if int(prompt) % 20 else "" for prompt in prompts]

    def by_prompt(prompts, _):
        return [int(prompt) / 400 for prompt in prompts]

    baseline, prompts = silent if silent_baseline else list, list(map(str, range(400)))
    live_audit(audit := Audit(), baseline, silent, prompts, by_prompt, max_pairs=300)
    audit.save("state")
    live_audit(audit := Audit.load("state"), baseline, silent, prompts, by_prompt)
    assert (audit.pairs, audit.left_out, bool(audit.undecided)) == (380, 20, is_undecided)


def test_it_gives_up_on_a_model_that_never_answers():
    prompts = map(str, range(10**6))
    live_audit(audit := Audit(), list, lambda batch: [""] * len(batch), prompts, list)
    assert audit.left_out == 50


def test_a_run_that_failed_in_its_scorer_asks_the_server_again():
    changed = []

    def script(request):
        return completion("a" * 150) if request["model"] in changed else echo(request)

    with chat_stub(script) as (url, _):
        command = "live", *live_arguments(url), "--batch-size", 30, "--out", "out"
        Path("score.py").write_text("def size(_, answers): raise KeyError")
        assert invoke(main, *command).code == 2
        changed.append("new")
        Path("score.py").write_text(SCORER)
        assert invoke(main, *command).code == 1


def test_absurd_sizes_are_refused():
    for call in (
        lambda: live_audit(Audit(), list, list, ["a"], list, batch_size=10**10),
        lambda: live_audit(Audit(), list, list, ["a"], list, max_pairs=10**10),
        lambda: endpoint_model("no server", "m", workers=10**10),
        lambda: endpoint_model("no server", "m", max_new_tokens=10**10),
        lambda: calibrate(*QUIET.T, bettor="network", repeats=10**10),
    ):
        with pytest.raises(ValueError, match="the limit is"):
            call()
