"""Loss, state and step time beside other optimisers: a small Llama on Shakespeare's characters.

Each optimiser's rate is tuned on seed 0, by doubling until the best has a worse one on both sides.
It then runs at that rate on three other seeds, which all optimisers share. It takes one core.
Times are measured afterwards, with all optimisers taking turns.
"""

import argparse
import statistics
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import torch
from bitsandbytes.optim import AdamW8bit
from torchao import optim as torchao

from offprints.adam_mini import AdamMini, plan
from offprints.adam_mini._cli import demo
from offprints.adam_mini._cli.demo import ADAM_MINI, ADAMW, BETAS, Recipe, Run, pretrain
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io import plot
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.formats import Format
from offprints.shared.io.text import read_text
from offprints.shared.progress import note
from offprints.shared.stats import Estimate

SEEDS, MOST_RATES = (1, 2, 3), 7
FULL, QUICK = Recipe(width=128, layers=2, steps=1000), Recipe(width=64, layers=2, steps=250)
INT8, HYBRID, MUON = "Adam-mini, int8", "Adam-mini, int8, Muon", "torch's Muon with AdamW"
PER_TENSOR, ADAFACTOR = "One block for each tensor", "Adafactor"
COLOURS = {ADAMW: plot.CONTROL, ADAM_MINI: plot.OURS, HYBRID: plot.OTHER, PER_TENSOR: plot.NEUTRAL}


def ours(overrides=None, **options):
    return lambda model, groups, lr: [
        AdamMini(groups, lr, BETAS, plan=plan(model, overrides=overrides), **options)
    ]


def muon(model, groups, lr):
    """As torch's manual advises: Muon for the hidden matrices, and AdamW for the rest."""
    hidden = [p for p in model.model.layers.parameters() if p.ndim == 2]
    groups[0]["params"] = [model.model.embed_tokens.weight, model.lm_head.weight]
    return [
        torch.optim.Muon(hidden, lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr, BETAS, fused=True),
    ]


OPTIMIZERS = demo.OPTIMIZERS | {
    INT8: ours(momentum="int8"),
    HYBRID: ours(momentum="int8", hidden="muon"),
    "bitsandbytes' 8-bit AdamW": lambda model, groups, lr: [AdamW8bit(groups, lr, BETAS)],
    "torchao's 8-bit AdamW": lambda model, groups, lr: [torchao.AdamW8bit(groups, lr, BETAS)],
    ADAFACTOR: lambda model, groups, lr: [torch.optim.Adafactor(groups, lr)],
    MUON: muon,
    PER_TENSOR: ours({"*": "tensor"}),
}
# Where each sweep starts. Adafactor's rate is relative to the size of the weights.
FIRST_RATES = {ADAFACTOR: 0.032, HYBRID: 0.004, MUON: 0.004}


def tune(run, first):
    sweep = [run(lr) for lr in (first / 2, first, first * 2)]
    while (best := min(sweep, key=lambda run: run.loss)) in (sweep[0], sweep[-1]):
        if len(sweep) == MOST_RATES:
            sys.exit(f"{best.optimizer}: the best rate is still at the edge, {best.lr}")
        sweep = [run(best.lr / 2), *sweep] if best is sweep[0] else [*sweep, run(best.lr * 2)]
    return sweep, best.lr


def time_steps(text, recipe):
    """For each optimiser, the median seconds of its own step, and of a whole training step."""
    own, whole = {name: [] for name in OPTIMIZERS}, {name: [] for name in OPTIMIZERS}
    for _ in range(5):
        for name, make in OPTIMIZERS.items():
            ends = []
            settings = {"progress": lambda *_, ends=ends: ends.append(time.perf_counter())}
            short = replace(recipe, steps=60)
            run = pretrain(text[:20_000], short, name, make, lr=1e-3, seed=0, **settings)
            own[name].append(run.step_seconds)
            whole[name] += torch.tensor(ends, dtype=torch.float64).diff().tolist()
    return {name: (statistics.median(own[name]), statistics.median(whole[name])) for name in own}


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
        rates = sorted({run.lr for name in COLOURS for run in sweeps[name]})
        left.set(title="Held-out loss on the tuning seed", xlabel="learning rate", xscale="log")
        left.set_xticks(rates, [f"{rate:g}" for rate in rates])
        left.minorticks_off()
        left.set(ylabel="nats a character")
        left.legend(loc=(0.5, 0.2))
        right.set(title="Loss above AdamW's: mean and range of three seeds", xlabel="step")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with input.txt")
    parser.add_argument("--out", type=Path, default=Path("runs/adam-mini-claim"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    text, recipe = read_text(options.data / "input.txt"), QUICK if options.quick else FULL
    cache = Cache(options.out / "cache")

    def cached(key, compute):
        key = (content_key(text), *key)
        if (saved := cache.get(key)) is None:
            cache.put(key, saved := compute())
        return saved

    def run(name, lr, seed=0, recipe=recipe):
        saved = cached(
            (recipe, name, lr, seed),
            lambda: asdict(pretrain(text, recipe, name, OPTIMIZERS[name], lr=lr, seed=seed)),
        )
        note(f"{name}, rate {lr:g}, seed {seed}: {saved['loss']:.4f}")
        return Run(**saved)

    sweeps, finals = {}, {}
    for name in OPTIMIZERS:
        first = FIRST_RATES.get(name, 0.001)
        sweeps[name], best = tune(lambda lr, name=name: run(name, lr), first)
        finals[name] = [run(name, best, seed) for seed in SEEDS]

    seconds = cached((recipe, "seconds"), lambda: time_steps(text, recipe))
    steps = int(recipe.steps * seconds[ADAMW][1] / seconds[HYBRID][1])
    shorter, rate = replace(recipe, steps=steps), finals[HYBRID][0].lr
    equal_time = [run(HYBRID, rate, seed, shorter) for seed in SEEDS]
    finals[f"{HYBRID}, in AdamW's time: {steps} steps"] = equal_time

    rows = [
        (
            name,
            f"{runs[0].lr:g}",
            f"{Estimate.of([run.loss for run in runs]):.3f}",
            "" if name == ADAMW else f"{gap(runs, finals[ADAMW]):.3f}",
            "" if name == ADAM_MINI else f"{gap(runs, finals[ADAM_MINI]):.3f}",
            f"{runs[0].state_bytes / runs[0].weights:.2f}",
            *(f"{1000 * part:.2f}" for part in seconds[runs[0].optimizer]),
        )
        for name, runs in finals.items()
    ]
    header = ("optimiser", "rate", "held-out loss", "above AdamW", "above Adam-mini")
    header += ("bytes a weight", "ms a step", "with the model")
    print_tables([Table(header, rows, title=f"{recipe}: {finals[ADAMW][0].weights:,} weights")])
    result = {"recipe": recipe, "sweeps": sweeps, "finals": finals, "seconds": seconds}
    Format("adam-mini/claim", 2, ["torch"]).write(options.out / "claim.json", result)
    draw(sweeps, finals, options.out / "claim.png")


if __name__ == "__main__":
    main()
