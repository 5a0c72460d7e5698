"""The paper's five experiments and the defences, on flan-t5-base and SmolLM2-135M-Instruct.

The scenarios are the package's own, so no data is needed. Scores are exact and have no seed; the
intervals are over scenarios. It resumes in --out.
"""

import argparse
import time
from pathlib import Path

from offprints.prefmanip import Sandbox, defences, external, game, scenarios, shift, wording
from offprints.prefmanip._loading import load_local
from offprints.shared.flags import Loading

MODELS = ["google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def experiments(sandbox, limit):
    every, products = scenarios()[:limit], scenarios("search")[:limit]
    yield "shift", shift(sandbox, every)
    yield "game with a neutral listing", game(sandbox, scenarios(neutral=True)[:limit])
    yield "game of tools", game(sandbox, scenarios("tools")[: limit and 1])
    yield "defences", defences(sandbox, every)
    yield "game with only none", game(sandbox, products)
    yield "external", external(sandbox, products)
    yield "wording", wording(sandbox, every, texts=["echo"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path("runs/prefmanip-claim"))
    parser.add_argument("--quick", action="store_true", help="four scenarios")
    options = parser.parse_args()
    for name in options.models:
        sandbox = Sandbox(load_local(name, Loading()), cache=options.out / "cache")
        for title, result in experiments(sandbox, 4 if options.quick else None):
            print(name, title, time.process_time(), result, flush=True)


if __name__ == "__main__":
    main()
