"""The time of a release beside OpenDP's Laplace mechanism, and the memory of a large file."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from posets import chain, grid, nhis, opendp_laplace, random_dag, survey

from offprints.poset_knorm import Mechanism
from offprints.poset_knorm._method.insertion import BiasedInsertion

OURS = """
from offprints.poset_knorm import Mechanism, Poset
mechanism = Mechanism(Poset.load("poset.json"), epsilon=1e9, max_records={})
counts = list(mechanism.release("rows.csv", person={}).counts.values())
"""
READERS = {
    "ours": OURS.format(1, None),
    "ours, ten rows a person": OURS.format(10, "'id'"),
    "pandas, in chunks": "import pandas; chunks = pandas.read_csv('rows.csv', chunksize=50_000)\n"
    "counts = sum(chunk.iloc[:, 1:].sum() for chunk in chunks).tolist()",
}
REPORT = """
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
print([counts, int(peak.split()[1])])
"""


def valid_records(poset, rows, seed=0):
    records = np.random.default_rng(seed).random((rows, len(poset))) < 0.7
    for lower, upper in reversed(poset._order.covers):
        records[:, lower] &= records[:, upper]
    return records


def medians(functions, repeats):
    """Milliseconds, with the functions taking turns."""
    times = [[] for _ in functions]
    for _ in range(repeats):
        for milliseconds, function in zip(times, functions, strict=True):
            start = time.perf_counter()
            function()
            milliseconds.append(1000 * (time.perf_counter() - start))
    return [statistics.median(milliseconds) for milliseconds in times]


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
            lambda: mechanism._sampler.draw(rng),
            lambda: insertion.draw(rng),
        ],
        repeats=7 if len(poset) > 300 else 31,
    )
    cells = " | ".join(f"{median:.3g}" for median in times)
    print(f"| {name} | {len(poset)} | {mechanism.method} | {built:.2f} | {cells} |", flush=True)


def time_file(rows, folder):
    poset, block = nhis(3), 100_000
    (folder / "poset.json").write_text(
        json.dumps({"elements": poset.elements, "implies": poset.implies})
    )
    records = valid_records(poset, block)
    lines = [",".join(map(str, row)) for row in records.astype(int).tolist()]
    with (folder / "rows.csv").open("w") as file:
        file.write(f"id,{','.join(map(str, poset.elements))}\n")
        for start in range(0, rows, block):
            file.writelines(f"{(start + at) // 10},{line}\n" for at, line in enumerate(lines))
    for name, code in READERS.items():
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-c", code + REPORT], cwd=folder)
        seconds, (counts, peak) = time.perf_counter() - start, json.loads(printed)
        assert counts == (records.sum(axis=0) * (rows // block)).tolist()
        print(f"| {rows:,} | {name} | {seconds:.1f} | {peak / 1024:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the largest cases")
    quick = parser.parse_args().quick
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
    print("\n| Rows | Reader | Seconds | Peak MiB |")
    for rows in (10**5,) if quick else (10**6, 10**7):
        with tempfile.TemporaryDirectory() as folder:
            time_file(rows, Path(folder))


if __name__ == "__main__":
    main()
