"""The time of a release beside OpenDP and data frame libraries, and the memory of a large file."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import pandas as pd
import polars as pl
from loading import measure_memory, medians, time_sources
from posets import chain, grid, nhis, opendp_laplace, random_dag, survey, valid_records

from offprints.poset_knorm import Mechanism
from offprints.poset_knorm._method.insertion import BiasedInsertion


def time_releases(name, poset):
    frame, rng = pd.DataFrame(valid_records(poset, 1000)), random.Random(0)
    start = time.perf_counter()
    mechanism = Mechanism(poset, epsilon=1)
    built = time.perf_counter() - start
    exact = Mechanism(poset, epsilon=1e9).release(frame).counts
    assert list(exact.values()) == opendp_laplace(len(poset), 1e9)(frame.sum().tolist())
    laplace, insertion = opendp_laplace(len(poset), 1), BiasedInsertion(poset._order)
    times = medians(
        [
            lambda: mechanism.release(frame),
            lambda: laplace(frame.sum().tolist()),
            lambda: mechanism._candidates.ball.sampler.draw(rng),
            lambda: insertion.draw(rng),
        ],
        repeats=7 if len(poset) > 300 else 31,
    )
    cells = " | ".join(f"{median:.3g}" for median in times)
    print(f"| {name} | {len(poset)} | {mechanism.method} | {built:.2f} | {cells} |", flush=True)


def time_posets(quick):
    print("| Poset | n | Sampler | Set-up, s | Release, ms | OpenDP | Our draw | Insertion's |")
    posets = {
        "NHIS": nhis(3),
        "5 × 5 grid": grid(5),
        "random DAG": random_dag(40, seed=0),
        "survey": survey(300),
        "chain": chain(2000),
    }
    for name, poset in (posets | ({} if quick else {"large survey": survey(1500)})).items():
        time_releases(name, poset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the largest cases")
    parser.add_argument("--only", choices=["posets", "sources", "memory"])
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    if options.only in (None, "posets"):
        time_posets(options.quick)
    with tempfile.TemporaryDirectory() as folder:
        if options.only in (None, "sources"):
            print(f"\nPolars has {pl.thread_pool_size()} threads. POLARS_MAX_THREADS sets that.")
            time_sources(10**5 if options.quick else 10**6, options.seed, Path(folder))
        if options.only in (None, "memory"):
            print("\n| Rows | File | Person | Seconds | Peak MiB |")
            for rows in (10**5,) if options.quick else (10**6, 10**7):
                measure_memory(rows, Path(folder))


if __name__ == "__main__":
    main()
