"""Does Adam-mini pre-train as well as AdamW? A small Llama on Shakespeare's characters.

Each optimiser's rate is tuned on seed 0, by doubling until the best has a worse one on both sides.
It then runs at that rate on three other seeds, which all optimisers share.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from offprints.adam_mini._cli.demo import (
    ADAM_MINI,
    ADAMW,
    PER_TENSOR,
    SINGLE_VALUE,
    Recipe,
    Run,
    pretrain,
)
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.text import read_text
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

COLOURS = {
    ADAMW: plot.CONTROL,
    ADAM_MINI: plot.OURS,
    SINGLE_VALUE: plot.OTHER,
    PER_TENSOR: plot.NEUTRAL,
}
RATES, SEEDS, MOST_RATES = (0.002, 0.004, 0.008), (1, 2, 3), 7
FULL, QUICK = Recipe(width=128, layers=2, steps=2000), Recipe(width=64, layers=2, steps=250)


def tune(run):
    sweep = [run(lr) for lr in RATES]
    while (best := min(sweep, key=lambda run: run.loss)) in (sweep[0], sweep[-1]):
        if len(sweep) == MOST_RATES:
            sys.exit(f"{best.optimizer}: the best rate is still at the edge, {best.lr}")
        sweep = [run(best.lr / 2), *sweep] if best is sweep[0] else [*sweep, run(best.lr * 2)]
    return sweep, best.lr


def gap(runs, baseline):
    return Estimate.of([run.loss - other.loss for run, other in zip(runs, baseline, strict=True)])


def draw(sweeps, finals, path):
    with plot.figure(path, panels=2) as (left, right):
        for name, colour in COLOURS.items():
            rates, losses = zip(*((run.lr, run.loss) for run in sweeps[name]), strict=True)
            left.plot(rates, losses, "o-", color=colour, label=name)
            steps = [step for step, _ in finals[name][0].curve]
            curves, adamw = (
                torch.tensor([run.curve for run in finals[key]])[..., 1] for key in (name, ADAMW)
            )
            right.plot(steps, (curves - adamw).mean(0), ".-", color=colour)
            right.fill_between(
                steps, *(curves - adamw).aminmax(dim=0), color=colour, alpha=0.12, lw=0
            )
        rates = sorted({run.lr for sweep in sweeps.values() for run in sweep})
        left.set(title="Held-out loss on the tuning seed", xlabel="learning rate", xscale="log")
        left.set_xticks(rates, [f"{rate:g}" for rate in rates])
        left.minorticks_off()
        left.set(ylabel="nats a character")
        left.legend()
        right.set(title="Loss above AdamW's: mean and range of three seeds", xlabel="step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with input.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/adam-mini-claim"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    text, recipe = read_text(options.data / "input.txt"), QUICK if options.quick else FULL
    cache = Cache(options.out / "cache")

    def run(name, lr, seed=0):
        key = (content_key(text), recipe, name, lr, seed)
        if (saved := cache.get(key)) is None:
            cache.put(key, saved := asdict(pretrain(text, recipe, name, lr=lr, seed=seed)))
        note(f"{name}, rate {lr:g}, seed {seed}: {saved['loss']:.4f}")
        return Run(**saved)

    sweeps, finals = {}, {}
    for name in COLOURS:
        sweeps[name], best = tune(lambda lr, name=name: run(name, lr))
        finals[name] = [run(name, best, seed) for seed in SEEDS]

    rows = [
        (
            name,
            f"{runs[0].lr:g}",
            f"{Estimate.of([run.loss for run in runs]):.3f}",
            "" if name == ADAMW else f"{gap(runs, finals[ADAMW]):.3f}",
            "" if name == ADAM_MINI else f"{gap(runs, finals[ADAM_MINI]):.3f}",
            f"{runs[0].state_bytes / finals[ADAMW][0].state_bytes:.1%}",
        )
        for name, runs in finals.items()
    ]
    header = ("optimiser", "rate", "held-out loss", "above AdamW", "above Adam-mini", "state")
    print_tables([Table(header, rows, title=f"{recipe}: {finals[ADAMW][0].weights:,} weights")])
    result = {"recipe": recipe, "sweeps": sweeps, "finals": finals}
    Format("adam-mini/claim", 1, ["torch"]).write(options.out / "claim.json", result)
    draw(sweeps, finals, options.out / "claim.png")


if __name__ == "__main__":
    main()
