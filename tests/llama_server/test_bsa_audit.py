from pathlib import Path

from offprints.bsa_audit._cli.app import main
from testkit.commands import invoke


def live(url, *flags, prompt="How do I cook dish {}?"):
    Path("prompts.txt").write_text("".join(f"{prompt.format(n)}\n" for n in range(25)))
    Path("score.py").write_text("def size(_, texts): return [min(len(t) / 99, 1) for t in texts]")
    return invoke(
        *(main, "live", "prompts.txt", "--function", "score.py:size", "--out", "out"),
        *("--baseline.model", "smol", "--baseline.endpoint", url, "--baseline.score-cut-off"),
        *("--baseline.max-new-tokens", 2, "--audited.max-new-tokens", 10, *flags),
    )


def test_a_shift_is_found(plain):
    assert live(plain).code == 1
    assert Path("out/replies.jsonl").read_text().count('"finish_reason"') == 50


def test_thoughts_are_not_scored(thinking):
    outcome = live(thinking)
    assert outcome.code == 3 and "no answer" in outcome.out


def test_rejected_requests_are_not_scored(small):
    outcome = live(small, prompt="word " * 300 + "{}")
    assert outcome.code == 3 and "50 rejected as too long" in " ".join(outcome.out.split())


def test_a_model_is_not_compared_with_itself(plain):
    live(plain, "--audited.model", "my-finetune").assert_refused("answers as 'smol'")
