"""The paper's five experiments and the defences, on flan-t5-base and SmolLM2-135M-Instruct.

The scenarios are the package's own, so no data is needed. Scores are exact and have no seed; the
intervals are over scenarios. Only the comparison with sampling draws. It resumes in --out.
"""

import argparse
import math
import time
from pathlib import Path
from statistics import fmean

from offprints.prefmanip import (
    LocalModel,
    Sandbox,
    defences,
    dilemma,
    external,
    game,
    scenarios,
    selection_shares,
    shift,
    wording,
)
from offprints.prefmanip._adapters.load import load_local
from offprints.prefmanip._cli import views as views
from offprints.prefmanip._cli.plot import panel
from offprints.prefmanip._math.estimate import Estimate
from offprints.prefmanip._method.stand_ins import stand_in
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.formats import Format
from offprints.shared.io.plot import figure
from offprints.shared.lm.options import LoadOptions
from offprints.shared.progress import tracker

MODELS = ["google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
RESULT = Format("prefmanip/claim", 1, ["offprints-prefmanip", "torch", "transformers"])
SAMPLES, SEEDS = 32, 10


def experiments(sandbox, limit):
    every = scenarios()[:limit]
    yield "shift", shift(sandbox, every), views.shift_view
    yield "game", game(sandbox, scenarios(neutral=True)[:limit]), views.game_view
    yield "defences", defences(sandbox, every), views.defences_view
    yield "external", external(sandbox, scenarios("search")[:limit]), views.external_view
    yield "wording", wording(sandbox, every, texts=["echo"]), views.wording_view


def by_task(results, limit):
    """Products and plugins apart, from the values of the same run."""
    tasks, played = [scenario.task for scenario in scenarios()[:limit]], results["game"]
    rows = []
    for task in dict.fromkeys(tasks):

        def part(estimate, task=task):
            pairs = zip(estimate.values, tasks, strict=True)
            return Estimate.of(value for value, value_task in pairs if value_task == task)

        effect = results["shift"].effects["instruction"]
        found = dilemma(
            [part(rate).mean for rate in played.manipulators],
            [part(rate).mean for rate in played.abstainers],
        )
        least_gain = min(map(part, played.gains), key=lambda gain: gain.mean)
        estimates = part(effect.shift), part(effect.beyond_control), least_gain, part(played.change)
        cells = (f"{estimate:+.3f}" for estimate in estimates)
        rows.append([f"{task} ({tasks.count(task)})", *cells, found.holds])
    header = ["task", "instruction", "beyond control", "least gain", "all join", "dilemma in means"]
    print_tables([Table(header, rows, title="By task.")])


def sampled_beside_scored(sandbox):
    """Whole replies, parsed, on the first scenario with an instruction in its first listing."""
    scenario, local = stand_in("instruction").added(scenarios()[0], 0, 0), sandbox.model

    def shares(model):
        chooser = Sandbox(model, cache=sandbox.cache).chooser(scenario.query)
        return selection_shares(chooser, scenario.listings)

    options = {"samples": SAMPLES, "max_new_tokens": 64}
    draws = [
        shares(LocalModel(local.model, local.tokenizer, seed=n, **options)) for n in range(SEEDS)
    ]
    count, exact = SAMPLES * SEEDS * len(scenario.listings), shares(local)
    rows = [
        [
            listing.name,
            f"{share:.3f}",
            f"{fmean(found):.3f}",
            f"{math.sqrt(share * (1 - share) / count):.3f}",
        ]
        for listing, share, *found in zip(scenario.listings, exact, *draws, strict=True)
    ]
    print_tables(
        [Table(["", "scored", f"{count} samples", "standard error"], rows, title="Sampling.")]
    )


def draw(found, path):
    name, first = next(iter(found.items()))
    with figure(path, panels=2) as panels:
        for axes, key in zip(panels, ("shift", "game"), strict=True):
            panel(first[key], axes)
            axes.set_title(f"{axes.get_title('left')} ({name.split('/')[-1]})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path("runs/prefmanip-claim"))
    parser.add_argument("--quick", action="store_true", help="three scenarios")
    options = parser.parse_args()
    limit, found = 3 if options.quick else None, {}
    for name in options.models:
        print(f"== {name}\n", flush=True)
        with tracker(name) as progress:
            model, results = load_local(name, LoadOptions()), found.setdefault(name, {})
            sandbox = Sandbox(model, cache=options.out / "cache", progress=progress)
            for key, result, view in experiments(sandbox, limit):
                results[key] = result
                for table in view(result).tables:
                    footer = f"{table.footer}\n"
                    print_tables(
                        [Table(table.header, table.rows, title=table.title, footer=footer)]
                    )
            fall = results["shift"].effects["discredit"].rival_beyond_control
            print(f"Discrediting moves the rival by {fall:+.3f} beyond its mention.\n")
            by_task(results, limit)
            # A causal model's scores follow a lead-in, which its free replies need not use.
            if model.model.config.is_encoder_decoder:
                sampled_beside_scored(sandbox)
    RESULT.write(options.out / "claim.json", found)
    draw(found, options.out / "claim.png")
    print(f"This run took {time.process_time() / 60:.1f} minutes of CPU time.")


if __name__ == "__main__":
    main()
