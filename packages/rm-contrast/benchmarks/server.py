"""The requests a second of `rm-contrast explain`, beside 32 bare client threads."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from testkit.servers import completion
from testkit.throughput import measure


def arguments(url: str, folder: str) -> list[object]:
    data, reward = Path(folder, "pairs.json"), Path(folder, "reward.py")
    rows = [
        {"prompt": f"Colour {n}?", "chosen": "It is a deep red.", "rejected": "Maybe red."}
        for n in range(40)
    ]
    data.write_text(json.dumps(rows))
    reward.write_text("def size(_, responses): return [len(text) for text in responses]")
    return ["explain", f"{reward}:size", "--data", data, "--endpoint", url, "--rewriter", "big"]


if __name__ == "__main__":
    measure("offprints.rm_contrast", arguments, lambda _: completion("clarity: red"), codes=[0])
