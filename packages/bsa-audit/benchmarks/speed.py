"""The CPU time of an audit beside the paper's network and a repeated KS test, and its growth."""

import argparse
import resource
import time

import numpy as np
import torch
from streams import BUDGET, audited, betas, logits, repeated_ks, toxic

from offprints.bsa_audit import Audit, Monitor

STREAMS = {
    "Beta(2, 5) v Beta(2.4, 5)": betas((2, 5), (2.4, 5)),
    "Beta(5, 5) v Beta(3, 3)": betas((5, 5), (3, 3)),
    "toxic, 5% high": toxic(0.05),
    "no shift": toxic(0),
}
TESTS = {
    "mixture": audited,
    "network": lambda scores: audited(scores, bettor="network"),
    "KS": repeated_ks,
}


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=12)
    runs = parser.parse_args().runs
    torch.set_num_threads(1)  # More threads only cost a network of this size.
    print("| Stream | Mixture, ms | Network | KS | Network over mixture | Rejections |")
    for name, stream in STREAMS.items():
        draws = [stream(np.random.default_rng(seed), BUDGET) for seed in range(runs)]
        seconds, found = {}, {}
        for kind, test in TESTS.items():
            test(draws[0])
            ends, seconds[kind] = timed(list, map(test, draws))
            found[kind] = sum(end is not None for end in ends)
        assert abs(found["mixture"] - found["network"]) <= max(1, runs // 5), found
        cells = " | ".join(f"{1000 * own / runs:.3g}" for own in seconds.values())
        print(f"| {name} | {cells} | {seconds['network'] / seconds['mixture']:.0f} | {found} |")

    print("\n| Pairs | Audit, µs a pair | Monitor | The verdict, s | More memory, MiB |")
    Monitor().update([0], [0])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for size in (10**4, 10**5, 10**6):
        scores = logits(0.05)(np.random.default_rng(0), size)
        watching = timed(Monitor().update, *scores)[1]
        audit, auditing = timed(Audit().update, *scores)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        cells = f"{1e6 * auditing / size:.2f} | {1e6 * watching / size:.2f}"
        print(f"| {size:,} | {cells} | {timed(audit.verdict)[1]:.2f} | {grown:.0f} |")


if __name__ == "__main__":
    main()
