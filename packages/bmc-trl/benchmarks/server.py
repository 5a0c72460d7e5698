"""The requests a second of `bmc-trl bridge`, beside 32 bare client threads."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from testkit.servers import completion
from testkit.throughput import measure


def arguments(url: str, folder: str) -> list[object]:
    pairs = [
        {"prompt": f"{n} + 1?", "chosen": f"That makes {n + 1}.", "rejected": f"The sum is {n}."}
        for n in range(2500)
    ]
    (data := Path(folder, "pairs.json")).write_text(json.dumps(pairs))
    return ["bridge", "--data", data, "--endpoint", url, "--editor", "editor"]


if __name__ == "__main__":
    measure("offprints.bmc_trl", arguments, lambda _: completion("The sum is more."), codes=[0])
