"""The paper's claims: the exponents, the plateau, and held-out loss at the scaled rate.

    python benchmarks/claim.py --data DIR --out claim

The MLPs learn scikit-learn's digits. The CNN learns DIR/cifar10-small/cifar10_small.npz, which has
JPEG files end to end in `train_jpeg`, their bounds in `train_offsets`, and `train_labels`. The same
command resumes.
"""

import argparse
import io
import math
import statistics
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from models import cnn
from PIL import Image
from scipy.signal import find_peaks

from offprints.gammascale import Recipe, Run, plateau_steps, scale_lr, sweep, trace
from offprints.gammascale._cli.demo import digits
from offprints.gammascale._cli.load import mlp
from offprints.gammascale._cli.plot import draw_curves
from offprints.gammascale._method.config import decades
from offprints.gammascale._method.plot import draw_plane
from offprints.gammascale._method.result import phase_plane
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.cache import Cache
from offprints.shared.io.plot import CONTROL, OURS, figure
from offprints.shared.stats import Estimate

CIFAR = "cifar10-small/cifar10_small.npz"
RECIPE = Recipe(steps=3000, noise=0.3, init="paper")
SIDES = (*decades(1e-5, 1e-2, 2), *decades(1e2, 1e5, 2))
COARSE = tuple(10.0**power for power in range(-14, 13, 2))


def net(depth, width=32):
    return partial(mlp, 64, 10, depth=depth, width=width, bias=False)


def cifar(folder):
    """Shrunk to 8 × 8 and standardised."""
    stored = np.load(folder / CIFAR)
    files = np.split(stored["train_jpeg"], stored["train_offsets"][1:-1])
    images = np.stack([Image.open(io.BytesIO(file.tobytes())).reduce(4) for file in files])
    images = torch.tensor(images).permute(0, 3, 1, 2).float()
    return (images - images.mean(0)) / images.std(), torch.tensor(stored["train_labels"]).long()


class Claim:
    def __init__(self, options):
        self.options, self.digits, self.cache = options, digits(), options.out / "cache"

    def seeds(self, count, first=0, quick=2):
        return range(first, first + (quick if self.options.quick else count))

    def traces(self, points, recipe, seeds, marks):
        """A list of runs of the depth-3 MLP for each seed."""
        found, cache = [], Cache(self.cache)
        for seed in seeds:
            if not (runs := cache.get(key := ("trace", points, recipe, seed, marks))):
                runs = trace(net(3), self.digits, points, recipe=recipe, seed=seed, marks=marks)
                cache.put(key, runs := [asdict(run) for run in runs])
            found.append([Run(**run) for run in runs])
        return found

    def exponents(self):
        rows = []

        def add(name, theory, model, data, recipe, seeds, **grid):
            found = sweep(model, data, recipe=recipe, seeds=seeds, cache=self.cache, **grid)
            depth = "" if found.depth is None else f"{found.depth:.1f}"
            depth += " ({:.1f} to {:.1f})".format(*ends) if (ends := found.depth_interval) else ""
            largest = f"{max(found.rich.gammas):.0e}" if found.rich.gammas else ""
            sides = f"{found.lazy} ({theory[0]})", f"{found.rich} ({theory[1]:.2f})"
            floors = f"{found.lazy_floor}", f"{found.rich_floor}"
            rows.append((name, len(seeds), *sides, largest, depth, *floors))
            print(*rows[-1], sep=" | ", flush=True)
            return found

        whole = {"gammas": decades(1e-5, 1e5, 2), "learning_rates": decades(1e-14, 1e12, 1)}
        sides = {"gammas": SIDES, "learning_rates": COARSE}
        portraits = {}
        for depth, grid in ((2, sides), (3, whole), (4, sides)):  # The figure shows the second.
            setting = f"SGD, L = {depth}", (2, 2 / depth), net(depth), self.digits
            portraits[depth] = add(*setting, RECIPE, self.seeds(8), **grid)
        for name, theory, change in (
            ("SGD, cross-entropy", (1, 2 / 3), {"loss": "cross-entropy"}),
            ("Sign descent", (1, 1 / 3), {"optimizer": "sign"}),
            ("Adam", (1, 1 / 3), {"optimizer": "adam"}),
            ("SGD, 100 steps", (2, 2 / 3), {"steps": 100}),
        ):
            recipe, seeds = replace(RECIPE, **change), self.seeds(3, quick=1)
            add(f"{name}, L = 3", theory, net(3), self.digits, recipe, seeds, **sides)
        if not self.options.quick:
            add(
                "SGD, stock start, biases, one rate, L = 3",
                (2, 2 / 3),
                *(partial(net(3), bias=True), self.digits),
                *(replace(RECIPE, init="keep", single_rate=True), self.seeds(3)),
                **sides,
            )
            add(
                "CNN, SGD, L = 4",
                (2, 0.5),
                *(partial(cnn, 3, 8), cifar(self.options.data)),
                *(replace(RECIPE, steps=2000, noise=0.1), self.seeds(3)),
                gammas=(1e-4, 1e-3, 1e-2, 1e2, 3e2, 1e3, 3e3),
                learning_rates=(1e-12, 1e12),
                resolution=0.1,
                max_loss=0.43,
            )
        header = "setting", "seeds", "lazy (theory)", "rich (theory)", "to γ", "depth"
        table = Table([*header, "lazy floor", "rich floor"], rows, title="Exponents of η_max")
        print_tables([table])
        return portraits[3]

    def plateau(self):
        gammas = 1.0, 1e2, 1e3, 1e4, 1e5, 1e6
        points = [(gamma, scale_lr(0.3, gamma=gamma, depth=3)) for gamma in gammas]
        seeds, rows = self.traces(points, replace(RECIPE, steps=30_000), self.seeds(5), 250), []
        bases = {gammas[n]: statistics.fmean(runs[n].plateau for runs in seeds) for n in (0, 1)}
        for runs in zip(*seeds, strict=True):
            gamma, mean = runs[0].gamma, partial(mean_over, runs)
            rows.append(
                [
                    f"{gamma:g}",
                    f"{mean(lambda run: run.plateau):,.0f}",
                    *(
                        f"{plateau_steps(steps, gamma=gamma, depth=3, base_gamma=base):,.0f}"
                        for base, steps in bases.items()
                    ),
                    f"{mean(lambda run: run.plateau * run.clock):.1f}",
                    f"{mean(drops):.1f}",
                    f"{mean(lambda run: run.alignment[0]):.2f}",
                    f"{mean(silent_alignment):.2f}",
                ]
            )
        header = "γ", "plateau, steps", "predicted from γ = 1", "from 100", "τ", "drops"
        table = Table(
            [*header, "CKA at step 1", "CKA as the loss passes 0.49"], rows, title="Plateau"
        )
        print_tables([table])
        return seeds[0][1:]

    def held_out(self):
        recipe, gammas = replace(RECIPE, steps=10_000), [10.0**power for power in range(-3, 5)]
        grid = {"gammas": [1], "learning_rates": decades(1e-2, 10, 4), "resolution": None}
        tuned = sweep(net(3), self.digits, recipe=recipe, cache=self.cache, **grid).best_lr(1)
        points = [(gamma, scale_lr(tuned, gamma=gamma, depth=3)) for gamma in gammas]
        points += [(gamma, tuned) for gamma in gammas]
        seeds = self.traces(points, recipe, self.seeds(10, first=100), 1)
        final = np.array([[math.nan if r.diverged else r.loss[-1] for r in runs] for runs in seeds])
        arms = dict(zip(("scaled", "unscaled"), np.split(final.T, 2), strict=True))
        rows = []
        for index, gamma in enumerate(gammas):
            scaled, runs = arms["scaled"][index], [seed_runs[index] for seed_runs in seeds]
            lead = summary(scaled - arms["scaled"][gammas.index(1)])
            stable = [run.lr * run.sharpness / 2 for run in runs if not run.diverged]
            losses = summary(scaled), lead, summary(arms["unscaled"][index])
            rows.append([f"{gamma:g}", *losses, f"{Estimate.of(stable):.2f}"])
        table = Table(
            [
                "γ",
                "scaled rate",
                "minus that of γ = 1",
                "unscaled rate",
                "η × sharpness / 2",
            ],
            rows,
            title=f"Held-out loss. η = {tuned:.3g} was tuned at γ = 1, on other seeds.",
        )
        print_tables([table])
        return gammas, arms

    def widths(self):
        rows, grid = [], {"gammas": [1], "learning_rates": decades(1e-4, 10, 3), "resolution": None}
        for optimizer in ("sgd", "adam"):
            for name, change in (
                ("the paper's start, layers' rates", {}),
                ("stock start, one rate", {"init": "keep", "single_rate": True}),
            ):
                recipe = replace(RECIPE, steps=300, optimizer=optimizer, **change)
                portraits = [
                    sweep(net(3, width), self.digits, recipe=recipe, cache=self.cache, **grid)
                    for width in (32, 128, 512)
                ]
                rows.append([f"{optimizer}, {name}", *(f"{p.best_lr(1):.2g}" for p in portraits)])
        print_tables([Table(["", "width 32", "128", "512"], rows, title="The best rate at γ = 1")])


def mean_over(runs, measure):
    return Estimate.of([measure(run) for run in runs])


def summary(losses):
    if diverged := int(np.isnan(losses).sum()):
        rest = f", the rest ≥ {np.nanmin(losses):.2g}" if diverged < len(losses) else ""
        return f"{diverged} of {len(losses)} diverged{rest}"
    return f"{Estimate.of(losses.tolist()):.3f}"


def silent_alignment(run):
    """The alignment at the last mark before the loss has fallen by 2%."""
    first = next(index for index, loss in enumerate(run.loss) if loss < 0.49)
    return run.alignment[max(0, first - 1)]


def drops(run):
    """Separate falls of the loss: peaks of its descent over 12% more steps, of prominence 0.01."""
    times = np.arange(0, math.log(run.steps[-1]), 0.04)
    loss = np.interp(times, np.log(run.steps), run.loss)
    return len(find_peaks(loss[:-3] - loss[3:], prominence=0.01)[0])


def draw(path, portrait, runs, gammas, arms):
    with figure(path, panels=3) as (plane, curves, losses):
        draw_plane(plane, phase_plane(portrait))
        draw_curves(curves, runs)
        curves.set_xlim(right=1e3)
        for (name, final), colour in zip(arms.items(), (OURS, CONTROL), strict=True):
            means = [Estimate.of(row.tolist()) for row in final]
            ends = [mean.mean for mean in means], [mean.margin for mean in means]
            losses.errorbar(gammas, *ends, fmt="o-", color=colour, label=f"{name} rate")
            lost = [gamma for gamma, row in zip(gammas, final, strict=True) if np.isnan(row).any()]
            if lost:
                losses.plot(lost, [0.55] * len(lost), "x", color=colour, label="diverged")
        losses.set(title="Held-out loss after 10,000 steps", xlabel="γ")
        losses.set_xscale("log")
        losses.set_ylim(0, 0.58)
        losses.legend(fontsize=8, loc="center left", bbox_to_anchor=(0, 0.65))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="needed for the CNN")
    parser.add_argument("--out", type=Path, default=Path("runs/gammascale-claim"))
    parser.add_argument("--quick", action="store_true", help="fewer seeds and settings, and no CNN")
    options = parser.parse_args()
    if not (options.quick or (options.data and (options.data / CIFAR).is_file())):
        parser.error(f"give --quick, or --data with a folder that holds {CIFAR}")
    torch.set_num_threads(1)
    claim = Claim(options)
    runs, losses = claim.plateau(), claim.held_out()
    if not options.quick:
        claim.widths()
    draw(options.out / "claim.png", claim.exponents(), runs, *losses)


if __name__ == "__main__":
    main()
