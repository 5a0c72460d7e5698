import json
from pathlib import Path

from offprints.bsa_audit._cli.app import main
from testkit.commands import invoke

REFUSED = {}


def test_live_scores_answers_and_no_thought(checkpoint):
    Path("prompts.txt").write_text("".join(f"Dish {number}?\n" for number in range(20)))
    Path("score.py").write_text("def size(_, answers): return [len(a) / 99 for a in answers]")
    outcome = invoke(
        *(main, "live", "prompts.txt", "--function", "score.py:size", "--json"),
        *("--baseline.model", checkpoint, "--baseline.system", "Be brief."),
        *("--baseline.max-new-tokens", 3, "--audited.max-new-tokens", 12),
        "--baseline.score-cut-off",
    )
    result = json.loads(outcome.out)["data"]
    assert outcome.code == 1 and "rose" in result["change"]["description"]
    assert result["pairs"] > 10  # Inside an open thought there would be none.
