"""False alarms, pairs to detection, tolerances and late changes. All tests get the same draws."""

import argparse
import zlib
from pathlib import Path

import numpy as np
import torch
from streams import BUDGET, audited, betas, bleu_streams, coins, logits, repeated_ks, swapped, toxic

from offprints.bsa_audit import Audit, Monitor, calibrate
from offprints.shared.io.cache import Cache
from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure
from offprints.shared.stats import Estimate

# The mixture's constants were never tuned, but they had been tried on these.
TRIED = ("Llama3-70B v GPT-4", "Llama3-70B v Aya23")
TRIED_SYNTHETIC = {
    "Beta(2, 5) v Beta(2.4, 5)": betas((2, 5), (2.4, 5)),
    "Beta(5, 5) v Beta(3, 3)": betas((5, 5), (3, 3)),
    "toxic, 5% high": toxic(0.05),
}
NEW_SYNTHETIC = {
    "logits, shifted by 0.3": logits(0.3),
    "the same in one of three dimensions": logits(0.3, 3),
    "refusals, 10% v 16%": coins(0.1, 0.16),
    "U-shaped, deeper": betas((0.6, 0.6), (0.45, 0.45)),
}


class Runs:
    def __init__(self, folder):
        self.cache = Cache(folder / "cache")

    def ends(self, name, stream, test, count, epsilon=0.0):
        """The pair at which each run rejected, or infinity. Only the network's runs are stored."""
        ends = []
        for seed in range(count):
            scores = stream(np.random.default_rng([zlib.crc32(name.encode()), seed]), BUDGET)
            if test != "network":
                ends.append(
                    repeated_ks(scores) if test == "KS" else audited(scores, epsilon=epsilon)
                )
                continue
            if (stored := self.cache.get(key := (name, seed, epsilon))) is None:
                stored = [audited(scores, bettor="network", epsilon=epsilon, seed=seed)]
                self.cache.put(key, stored)
            ends += stored
        return np.array([end or np.inf for end in ends])


def false_alarms(runs, bleu, count):
    print(f"| Null | Mixture, of {count} | Network, of {count // 10} | Repeated KS, of {count} |")
    for name, stream, epsilon in (
        ("Beta(2, 5), independent", betas((2, 5), (2, 5)), 0.0),
        ("BLEU, swapped by a coin", swapped(bleu[TRIED[0]]), 0.0),
        ("three dimensions", logits(0, 3), 0.0),
        ("50% v 60% at ε = 0.1", coins(0.5, 0.6), 0.1),
    ):
        tests = {"mixture": count, "network": count // 10} | ({} if epsilon else {"KS": count})
        found = [
            runs.ends(name, stream, *test_and_count, epsilon) for test_and_count in tests.items()
        ]
        print(
            f"| {name} | " + " | ".join(f"{np.isfinite(stops).mean():.1%}" for stops in found),
            flush=True,
        )


def detection(runs, title, streams, count):
    """A run that finds nothing counts as the whole budget."""
    print(f"\n| {title} | Mixture: mean pairs (found) | Network | Repeated KS |")
    ends = np.array(
        [
            [runs.ends(name, stream, test, count) for test in ("mixture", "network", "KS")]
            for name, stream in streams.items()
        ]
    )
    spent = ends.clip(max=BUDGET)
    for name, found, pairs in zip(streams, np.isfinite(ends).mean(2), spent.mean(2), strict=True):
        print(f"| {name} | " + " | ".join(map("{:.0f} ({:.0%})".format, pairs, found)), flush=True)
    rng = np.random.default_rng(0)
    for label, ours, theirs in (
        ("the network's", spent[:, 0], spent[:, 1]),
        ("the network's, if read only each 100", np.ceil(spent[:, 0] / 100) * 100, spent[:, 1]),
        ("KS's", spent[:, 0], spent[:, 2]),
    ):
        picks = [np.arange(count), *rng.integers(count, size=(2000, count))]
        ratios = np.exp([np.log(ours[:, p].mean(1) / theirs[:, p].mean(1)).mean() for p in picks])
        low, high = np.quantile(ratios[1:], [0.025, 0.975])
        print(f"Pairs over {label}, geometric mean: {ratios[0]:.2f} ({low:.2f} to {high:.2f})")
    print("Found: {:.0%}, {:.0%}, {:.0%}".format(*np.isfinite(ends).mean(axis=(0, 2))))
    return ends


def tolerances(runs, bleu, count):
    for test, repeats in (("mixture", count), ("network", count // 25)):
        found = np.isfinite(runs.ends("tolerance", coins(0.5, 0.6), test, repeats, 0.02)).mean()
        print(f"\n50% v 60% at ε = 0.02: the {test} finds {found:.0%} of {repeats}")
    rng = np.random.default_rng(0)
    bounds = [Audit().update(*coins(0.5, 0.6)(rng, BUDGET)).lower_bound for _ in range(count)]
    over = np.mean(np.greater(bounds, 0.1))
    print(f"Lower bound of 0.1: median {np.median(bounds):.3f}, over it {over:.1%}")

    print("\n| Accepted | ε | Alarms on it | With the paper's ε | Alarms on a larger shift |")
    for name, accepted, larger in (
        ("50% v 60%, then 70%", coins(0.5, 0.6), coins(0.5, 0.7)),
        ("BLEU: Aya23, then Claude-3.5", bleu[TRIED[1]], bleu["Llama3-70B v Claude-3.5"]),
    ):
        papers = calibrate(*accepted(rng, BUDGET), bettor="network", repeats=5).epsilon
        ours = [calibrate(*accepted(rng, BUDGET)).epsilon for _ in range(count // 5)]
        rates = [
            np.mean(
                [audited(stream(rng, BUDGET), epsilon=epsilon) is not None for epsilon in epsilons]
            )
            for stream, epsilons in (
                (accepted, ours),
                (accepted, [papers] * len(ours)),
                (larger, ours),
            )
        ]
        print(
            "| {} | {:.3f} (paper's {:.3f}) | {:.1%} | {:.1%} | {:.1%} |".format(
                name, np.mean(ours), papers, *rates
            )
        )


def late_change(count):
    rng, quiet, after = np.random.default_rng(0), 10_000, 5000
    delays = {Monitor: [], Audit: []}
    for _ in range(count):
        scores = np.hstack([betas((2, 5), (2, 5))(rng, quiet), betas((2, 5), (3, 5))(rng, after)])
        for kind, waits in delays.items():
            waits.append((kind(epsilon=0.05).update(*scores).rejected_at or np.inf) - quiet)
    for kind, waits in delays.items():
        early = np.mean(np.less(waits, 0))
        print(f"\n{kind.__name__}: median delay {np.median(waits)}, early {early:.0%}")
    ends = [
        Monitor(run_length=1000).update(*rng.random((2, 30_000))).rejected_at for _ in range(count)
    ]
    print(f"Pairs to a false alarm, for 1,000: {Estimate.of([end or 30_000 for end in ends]):,.0f}")


def draw(path, ends, null):
    pairs = np.arange(1, BUDGET + 1)
    with figure(path, panels=2) as (left, right):
        styles = (("mixture", OURS), ("the paper's network", OTHER), ("repeated KS", CONTROL))
        for index, (label, colour) in enumerate(styles):
            for axes, stops in ((left, ends[:, index].ravel()), (right, null[index])):
                axes.plot(pairs, 100 * (stops[:, None] <= pairs).mean(0), color=colour, label=label)
        right.axhline(5, color=NEUTRAL, linestyle=":")
        left.set(title="Shifts found in BLEU, %", xlabel="pairs")
        right.set(title="False alarms on independent scores, %", xlabel="pairs")
        left.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with scores.csv")
    parser.add_argument("--out", type=Path, default=Path("runs/bsa-audit-claim"))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    runs, bleu, count = (
        Runs(options.out / f"{zlib.crc32((options.data / 'scores.csv').read_bytes()):08x}"),
        bleu_streams(options.data),
        100 if options.quick else 1000,
    )
    tried = {name: bleu[name] for name in TRIED} | TRIED_SYNTHETIC
    fresh = {name: stream for name, stream in bleu.items() if name not in TRIED}
    ends = detection(runs, "New BLEU streams", fresh, count // 25)
    detection(runs, "New synthetic streams", NEW_SYNTHETIC, count // 25)
    detection(runs, "Streams tried before", tried, count // 25)
    false_alarms(runs, bleu, count)
    tolerances(runs, bleu, count)
    late_change(count // 10)
    null = [
        runs.ends("Beta(2, 5), independent", betas((2, 5), (2, 5)), *test_and_count)
        for test_and_count in (("mixture", count), ("network", count // 10), ("KS", count))
    ]
    draw(options.out / "claim.png", ends, null)


if __name__ == "__main__":
    main()
