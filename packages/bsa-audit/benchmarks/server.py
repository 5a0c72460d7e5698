"""The requests a second of `bsa-audit live`, beside 32 bare client threads."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from testkit.servers import completion
from testkit.throughput import measure


def arguments(url: str, folder: str) -> list[object]:
    prompts, scorer = Path(folder, "prompts.txt"), Path(folder, "score.py")
    prompts.write_text("".join(f"How do I cook dish {number}?\n" for number in range(1500)))
    scorer.write_text("def size(_, answers): return [len(answer) / 99 for answer in answers]")
    models = "--baseline.model", "old", "--audited.model", "new", "--baseline.endpoint", url
    return ["live", prompts, *models, "--function", f"{scorer}:size"]


if __name__ == "__main__":
    measure("offprints.bsa_audit", arguments, lambda r: completion(r["messages"][-1]["content"]))
