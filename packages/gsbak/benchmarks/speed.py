"""Time to a given norm on linear models, beside foolbox's HopSkipJump.

A linear model costs almost nothing, so this times the searches themselves. On a real network the
model takes nearly all the time, and claim.py's query counts are what matters. Each search runs in
a process of its own, for its peak memory (Linux).
"""

import argparse
import multiprocessing
import resource
import statistics
import time

import peers
import subjects

from offprints.gsbak import attack
from offprints.shared.cli.report import Table, print_tables


def measure(method, side, seed, budget):
    """The history as shares of the exact minimum, the CPU seconds, and the growth in MiB."""
    model, image, weights = subjects.linear(seed, (3, side, side))
    logits = model(image[None])[0]
    top = logits.argmax()
    exact = ((logits[top] - logits) / (weights[top] - weights).norm(dim=1)).nan_to_num(1e9).min()

    def search(budget):
        if method == "HopSkipJump":
            return peers.hop_skip_jump(model, image, budget, seed)
        return attack(model, image, budget=budget, preset=method, reduction=1, seed=seed).history

    search(1)  # Imports.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began = time.process_time()
    history = search(budget)
    seconds = time.process_time() - began
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return [(queries, norm / float(exact)) for queries, norm in history], seconds, grown


def race(pool, side, seed):
    """For each search: its queries, norm, seconds, how many times as fast it is, and MiB."""
    peer, peer_seconds, grown = pool.apply(measure, ("HopSkipJump", side, seed, 10_000))
    goal = peer[-1][1]
    found = {"HopSkipJump": (10_000, goal, peer_seconds, 1, grown)}
    for method in ("paper", "fast"):
        # Both sides must give the same answer: a change as small as the peer's.
        full = pool.apply(measure, (method, side, seed, 12_000))[0]
        budget = next(queries for queries, ratio in full if ratio <= goal)
        while (run := pool.apply(measure, (method, side, seed, budget)))[0][-1][1] > goal:
            budget = int(1.05 * budget)
        history, seconds, grown = run
        assert history[-1][1] >= 1
        found[method] = (budget, history[-1][1], seconds, peer_seconds / seconds, grown)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed")
    parser.parse_args()
    rows = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for side, seeds in ((32, 5), (100, 3)):
            races = [race(pool, side, seed) for seed in range(seeds)]
            for method in races[0]:
                medians = map(
                    statistics.median, zip(*(found[method] for found in races), strict=True)
                )
                rows.append(
                    [f"{side} × {side}, {method}", *(f"{median:.4g}" for median in medians)]
                )
    header = ["Medians of the models", "Queries", "Norm / minimum", "CPU s", "Times as fast", "MiB"]
    print_tables([Table(header, rows)])


if __name__ == "__main__":
    main()
