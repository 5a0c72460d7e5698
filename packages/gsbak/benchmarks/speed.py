"""Time to a given norm on a linear model, beside foolbox's HopSkipJump.

A linear model costs almost nothing, so this times the searches themselves. On a real network the
model takes nearly all the time, and claim.py's query counts are what matters. Each search runs in
a process of its own, for its peak memory (Linux).
"""

import argparse
import multiprocessing
import resource
import time

import peers
import subjects

from offprints.gsbak import attack
from offprints.shared.cli import print_table


def measure(method, side, budget):
    """The history as shares of the exact minimum, the CPU seconds, and the growth in MiB."""
    model, image, weights = subjects.linear(0, (3, side, side))
    logits = model(image[None])[0]
    top = logits.argmax()
    exact = ((logits[top] - logits) / (weights[top] - weights).norm(dim=1)).nan_to_num(1e9).min()

    def search(budget):
        if method == "HopSkipJump":
            return peers.hop_skip_jump(model, image, budget, 0)
        return attack(model, image, budget=budget, preset=method, reduction=1).history

    search(1)  # Imports.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began = time.process_time()
    history = search(budget)
    seconds = time.process_time() - began
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return [(queries, norm / float(exact)) for queries, norm in history], seconds, grown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed")
    parser.parse_args()
    rows = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for side in (32, 100):
            peer, peer_seconds, grown = pool.apply(measure, ("HopSkipJump", side, 10_000))
            goal = peer[-1][1]
            rows.append([f"{side} × {side}, HopSkipJump", 10_000, f"{goal:.2f}"])
            rows[-1] += [f"{peer_seconds:.2f}", "", f"{grown:.0f}"]
            for method in ("paper", "fast"):
                # Both sides must give the same answer: a change as small as the peer's.
                budget = 500
                while True:
                    history, seconds, grown = pool.apply(measure, (method, side, budget))
                    if history and history[-1][1] <= goal:
                        break
                    full = pool.apply(measure, (method, side, 10_000))[0]
                    needed = next(queries for queries, ratio in full if ratio <= goal)
                    budget = max(needed, int(1.05 * budget))
                assert 1 <= history[-1][1] <= goal
                rows.append([f"{side} × {side}, {method}", budget, f"{history[-1][1]:.2f}"])
                rows[-1] += [f"{seconds:.2f}", f"{peer_seconds / seconds:.1f}", f"{grown:.0f}"]
    print_table(["Search", "Queries", "Norm / minimum", "CPU s", "Times as fast", "MiB"], rows)


if __name__ == "__main__":
    main()
