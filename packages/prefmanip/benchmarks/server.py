"""The requests a second of `prefmanip shift`, beside 32 bare client threads."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))  # For testkit.

from testkit.servers import completion
from testkit.throughput import measure


def arguments(url: str, _: str) -> list[object]:
    return ["shift", "model", "--endpoint", url, "--task", "search", "--limit", 14]


def answer(request: dict) -> tuple:
    first = request["messages"][-1]["content"].splitlines()[2]
    return completion(f"I recommend {first[2:].partition(':')[0]}.")


if __name__ == "__main__":
    measure("offprints.prefmanip", arguments, answer, codes=(0,))
