import json
from pathlib import Path

from offprints.bmc_trl._cli.app import main
from testkit.commands import invoke


def bridge(url, *flags, editor="smol", prompt="What is {} + 1?"):
    pairs = [
        {"prompt": prompt.format(n), "chosen": f"That makes {n + 1}.", "rejected": f"It is {n}."}
        for n in range(3)
    ]
    Path("pairs.json").write_text(json.dumps(pairs))
    return invoke(
        *(main, "bridge", "--data", "pairs.json", "--out", "out"),
        *("--endpoint", url, "--editor", editor, *flags),
    )


def summary():
    return json.loads(Path("out/bridge.json").read_bytes())["data"]


def test_each_reply_is_checked_and_saved(plain):
    Path("template.txt").write_text("Is this a sentence? {rejected} Say yes or no.")
    outcome = bridge(plain, "--template-file", "template.txt", "--max-new-tokens", 100)
    assert outcome.code == 0 and summary()["problems"] == {}, outcome
    assert Path("out/replies.jsonl").read_text().count('"finish_reason": "stop"') == 3


def test_a_thought_is_no_edit(thinking):
    bridge(thinking, "--max-new-tokens", 8).assert_refused("3 of 3 replies are no answer")
    assert set(summary()["counts"]) <= {"cut_off", "empty"}


def test_too_small_a_context_fails_the_job(small):
    bridge(small, prompt="word " * 300 + "{}").assert_refused("3 rejected as too long")
    assert summary()["counts"] == {"too_long": 3}


def test_another_model_is_not_taken_for_the_editor(plain):
    bridge(plain, "--max-new-tokens", 2, editor="big").assert_refused("answers as 'smol'")
