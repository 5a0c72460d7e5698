"""The paper's error ratios with an exact sampler, the bias of its own, real data, and OpenDP."""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd
from posets import nhis, opendp_laplace, random_dag
from rivals import beside_opendp

from offprints.poset_knorm import Mechanism, Poset, audit
from offprints.poset_knorm._math.ball import squared_noise
from offprints.poset_knorm._math.baselines import cube_error
from offprints.poset_knorm._method.audit import worst_loss_found
from offprints.poset_knorm._method.insertion import BiasedInsertion
from offprints.poset_knorm._method.sampler import simulated_depths
from offprints.shared.io.plot import CONTROL, NEUTRAL, OURS, figure
from offprints.shared.stats import Estimate

STEPS = {"fLength": 15, "fWidth": 6, "fAlpha": 5}


def ratio_to_cube(sampler, draws, seed):
    batches = simulated_depths(sampler, draws, seed)
    error = sum(squared_noise(depth)[:, :-1].sum() for depth in batches) / draws
    return float(error) / cube_error(len(sampler.order))


def surveys(draws):
    print("| NHIS sections | n | Simplices | Exact, over ℓ∞ | Insertion | Its loss at ε = 1 |")
    for sections in (1, 2, 3):
        poset = nhis(sections)
        exact, insertion = (
            Mechanism(poset, epsilon=1)._candidates.ball.sampler,
            BiasedInsertion(poset._order),
        )
        ours, papers = (
            Estimate.of([ratio_to_cube(sampler, draws, seed) for seed in range(10)])
            for sampler in (exact, insertion)
        )
        loss = worst_loss_found(insertion, 1.0, seed=0)
        print(
            f"| {sections} | {len(poset)} | {exact.simplices:,} | {ours:.3f} | {papers:.3f} "
            f"| {loss:.2f} or more |"
        )
    for name in ("counting", "rejection", "insertion"):
        print(audit(nhis(1), name))


def random_dags(graphs):
    print("\n| n | Exact, over ℓ∞ | Insertion | Samplers | Relations dropped |")
    curves = {}
    for size in range(5, 41, 5):
        mechanisms = [
            Mechanism(random_dag(size, seed), epsilon=1, mechanism="poset")
            for seed in range(graphs)
        ]
        samplers = [
            (mechanism._candidates.ball.sampler, BiasedInsertion(mechanism.poset._order))
            for mechanism in mechanisms
        ]
        curves[size] = [
            Estimate.of([ratio_to_cube(sampler, 500, seed) for seed, sampler in enumerate(kind)])
            for kind in zip(*samplers, strict=True)
        ]
        methods = ", ".join(sorted({mechanism.method for mechanism in mechanisms}))
        dropped = sum(len(mechanism.dropped) for mechanism in mechanisms)
        print("| {} | {:.3f} | {:.3f} | {} | {} |".format(size, *curves[size], methods, dropped))
    return curves


def real_data(folder, releases):
    """Three survival curves. Releases take no seed, so each run differs within its interval."""
    table = pd.read_csv(folder / "magic04.csv.gz", header=None, usecols=[0, 1, 8])
    table.columns = list(STEPS)
    cuts = {name: step * np.arange(1, 17) for name, step in STEPS.items()}
    curves = np.array([(table[name].to_numpy() >= cuts[name][:, None]).sum(1) for name in STEPS])
    bins, truth = -np.diff(curves, append=0), curves.ravel()
    mechanism = Mechanism(Poset.from_thresholds(cuts), epsilon=1)
    ours = [mechanism.release(table) for _ in range(releases)]
    on_bins, on_counts = opendp_laplace(3, 1), opendp_laplace(48, 1)

    def from_histograms():
        noisy = np.reshape(on_bins(bins.ravel().tolist()), bins.shape)
        return noisy[:, ::-1].cumsum(axis=1)[:, ::-1].ravel()

    arms = {
        "this mechanism": [list(release.counts.values()) for release in ours],
        "the same, made consistent": [list(release.consistent().values()) for release in ours],
        "OpenDP's Laplace on three histograms": [from_histograms() for _ in ours],
        "OpenDP's Laplace on the counts": [on_counts(truth.tolist()) for _ in ours],
    }
    print(f"\n| {len(table):,} rows, {releases:,} releases | Squared error |")
    for name, counts in arms.items():
        print(f"| {name} | {Estimate.of(((counts - truth) ** 2).sum(axis=1).tolist()):,.0f} |")
    ends = np.array([list(release.intervals().values()) for release in ours])
    held = Estimate.of(((ends[..., 0] <= truth) & (truth <= ends[..., 1])).mean(axis=1).tolist())
    print(f"95% intervals held {held:.3f}. Planned: {mechanism.plan().squared_errors}")


def draw(path, curves):
    poset, draws = nhis(1), 200_000
    with figure(path, panels=2) as (left, right):
        for kind, (label, colour) in enumerate([("exact", OURS), ("insertion", CONTROL)]):
            means, margins = np.array([(e[kind].mean, e[kind].margin) for e in curves.values()]).T
            left.errorbar(list(curves), means, margins, fmt=".-", color=colour, label=label)
            sampler = (
                Mechanism(poset, epsilon=1)._candidates.ball.sampler,
                BiasedInsertion(poset._order),
            )[kind]
            depths = np.concatenate(list(simulated_depths(sampler, draws, seed=0)), axis=1)
            _, seen = np.unique(np.hstack(depths), axis=0, return_counts=True)
            right.plot(np.sort(seen) * len(seen) / draws, "o", color=colour, label=label)
        left.axhline(0.1, color=NEUTRAL, linestyle=":")
        left.set(title="Squared error over ℓ∞'s, on random DAGs", xlabel="elements", ylim=(0, None))
        right.axhline(1, color=NEUTRAL, linestyle=":")
        right.set(title="Draws over a uniform law's, on NHIS section 1", xlabel="simplex, sorted")
        left.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with magic04.csv.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/poset-knorm-claim"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    share = 0.1 if options.quick else 1
    beside_opendp(math.ceil(3000 * share))
    real_data(options.data, math.ceil(1000 * share))
    surveys(math.ceil(20_000 * share))
    draw(options.out / "claim.png", random_dags(math.ceil(30 * share)))


if __name__ == "__main__":
    main()
