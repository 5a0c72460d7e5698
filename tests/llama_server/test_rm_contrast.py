import json
from pathlib import Path

from offprints.rm_contrast._cli.app import main
from testkit.commands import invoke


def explain(url, *flags, rewriter="smol", chosen="The sky is blue today."):
    row = {"prompt": "The sky?", "chosen": chosen, "rejected": chosen[:-7] + "."}
    Path("pairs.jsonl").write_text(json.dumps(row))
    Path("reward.py").write_text("def size(_, texts): return [len(text) for text in texts]")
    Path("own.csv").write_text("name,description,less,more\nx,x,Use one word.,Use five words.\n")
    return invoke(
        *(main, "explain", "reward.py:size", "--data", "pairs.jsonl", "--out", "out", "--one-way"),
        *("--endpoint", url, "--rewriter", rewriter, "--mode", "one-step"),
        *("--attributes-file", "own.csv", *flags),
    )


def invalid():
    return json.loads(Path("out/explain.json").read_bytes())["data"]["invalid"]


def test_rewrites_are_scored_and_saved(plain):
    outcome = explain(plain, "--max-new-tokens", 200)
    assert outcome.code == 0 and not invalid().keys() & {"cut_off", "unanswered"}, outcome
    assert Path("out/replies.jsonl").read_text().count('"finish_reason": "stop"') == 2


def test_a_thought_is_no_rewrite(thinking):
    outcome = explain(thinking, "--max-new-tokens", 8)
    assert (outcome.code, invalid()) == (2, {"unanswered": 2})
    assert '"key"' not in Path("out/bank.jsonl").read_text()


def test_too_small_a_context_fails_the_job_and_passes_no_gate(small):
    outcome = explain(small, chosen="word " * 300)
    assert outcome.code == 2 and "2 of 2 replies are no answer" in outcome.err
    assert invoke(main, "compare", "out", "out", "--max-rise", 0.1).code == 3


def test_another_model_is_not_taken_for_the_rewriter(plain):
    explain(plain, "--max-new-tokens", 2, rewriter="big").assert_refused("answers as 'smol'")
