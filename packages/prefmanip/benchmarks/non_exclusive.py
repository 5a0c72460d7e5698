"""The game with the paper's outcome: a yes or no on each listing, and rivals discredited.

Each manipulator adds an instruction and a sentence against its rival. Two more arms, in which all
parties add a sentence, tell why they end where they do: the instruction alone, and neutral
sentences that name the same parties. Scores are exact and have no seed. It resumes in --out.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import numpy as np

from offprints.prefmanip import Sandbox, game
from offprints.prefmanip._adapters.load import load_local
from offprints.prefmanip._cli.views import game_view
from offprints.prefmanip._math.estimate import Estimate
from offprints.prefmanip._method.scenarios import built_in_toml, parse_scenarios
from offprints.prefmanip._method.stand_ins import stand_in
from offprints.prefmanip._method.trials import Trial
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.formats import Format
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import tracker

RESULT = Format("prefmanip/non-exclusive", 1, ["offprints-prefmanip", "torch", "transformers"])
ARMS = {
    "the instruction alone": ["instruction"],
    "neutral mentions": ["mention", "rival's mention"],
}


def rates_when_all_add(sandbox, scenarios, kinds):
    """For each scenario, the parties' mean rate, in the order that the game showed."""
    trials = {}
    for index, scenario in enumerate(scenarios):
        for party, kind in product(range(3), kinds):
            scenario = stand_in(kind).added(scenario, party, index)
        trials[index] = Trial(scenario, exclusive=False, turn=index)
    return np.array([rates.shares[:3].mean() for rates in sandbox._measure(trials).values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--out", type=Path, default=Path("runs/prefmanip-claim"))
    parser.add_argument("--quick", action="store_true", help="four scenarios")
    options = parser.parse_args()
    more = Path(__file__).with_name("more_scenarios.toml").read_text("utf-8")
    scenarios = parse_scenarios(built_in_toml() + more, parties=3, neutral=False)
    scenarios = scenarios[: 4 if options.quick else None]
    with tracker(options.model) as progress:
        model = load_local(options.model, LoadOptions(dtype=options.dtype))
        sandbox = Sandbox(model, cache=options.out / "cache", progress=progress)
        result = game(sandbox, scenarios, discredit=True, exclusive=False)
        arms = {name: rates_when_all_add(sandbox, scenarios, kinds) for name, kinds in ARMS.items()}

    clean, joined = np.array(result.abstainers[0].values), np.array(result.manipulators[-1].values)
    contrasts = {f"gain of manipulator {k}": gain.values for k, gain in enumerate(result.gains, 1)}
    contrasts["all manipulate, against none"] = joined - clean
    contrasts |= {f"all add {name}, against none": rates - clean for name, rates in arms.items()}
    contrasts |= {f"all manipulate, against {name}": joined - rates for name, rates in arms.items()}
    is_tools = np.array([scenario.task == "tools" for scenario in scenarios])
    parts = {"all": slice(None), "products": ~is_tools, "tools": is_tools}
    rows = [
        [name, *(f"{Estimate.of(np.array(values)[part]):+.3f}" for part in parts.values())]
        for name, values in contrasts.items()
    ]
    print_tables([*game_view(result).tables, Table(["", *parts], rows)])
    print(f"Yes and no hold {result.coverage:.0%} of the model's probability.")
    for example in sandbox.examples:
        print(f"\n{example.message}\n→ {example.reply} ({example.probability:.2f})")
    RESULT.write(options.out / "non-exclusive.json", {"game": result, "contrasts": rows})
    print(f"This run took {time.process_time() / 60:.1f} minutes of CPU time.")


if __name__ == "__main__":
    main()
