"""The CPU time of an audit beside other tests, its growth, and the command's beside a script's.

    python benchmarks/speed.py [--only bettors|growth|command|compare]

The script reads the file with Polars, and asks `Audit` for the verdict that the command prints.
For `compare`, it joins the logs with Polars and runs one test, where the command tests the shape
too. Both run as whole processes, so their imports count.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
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
SCRIPT = """
import json, sys
from dataclasses import asdict
import polars as pl
from offprints.bsa_audit import Audit

table = pl.read_csv(sys.argv[1], columns=["old", "new"])
audit = Audit().update(table["old"].to_numpy(), table["new"].to_numpy())
print(json.dumps(asdict(audit.verdict())))
"""
JOIN_SCRIPT = """
import json, sys
import polars as pl
from scipy import stats

old, new, case, score = sys.argv[1:]
scan = pl.scan_csv if old.endswith(".csv") else pl.scan_ndjson
old, new = (scan(path).group_by(case).agg(pl.mean(score)) for path in (old, new))
x, y = old.join(new, on=case).drop(case).collect().to_numpy().T
print(json.dumps({"difference": (y - x).mean(), "p_value": stats.ttest_rel(x, y).pvalue}))
"""
# A process's peak memory starts at its parent's, so a small parent starts the one that is measured.
LAUNCHER = """
import resource, subprocess, sys

subprocess.run([sys.executable, *sys.argv[1:]])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, file=sys.stderr)
"""


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def bettors(runs):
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
        cells = " | ".join(f"{1000 * total / runs:.3g}" for total in seconds.values())
        print(f"| {name} | {cells} | {seconds['network'] / seconds['mixture']:.0f} | {found} |")


def growth():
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


def run_python(*arguments):
    """The JSON that a process prints, and its CPU seconds and peak MB."""
    launch = [sys.executable, "-c", LAUNCHER, *arguments]
    done = subprocess.run(launch, capture_output=True, text=True, check=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), [float(word) for word in done.stderr.split()[-2:]]


def command_beside_script(path, repeats):
    """The median CPU seconds and peak MB of the script, and then of the command."""
    flags = "--baseline", "old", "--audited", "new", "--no-shuffle", "--json"
    costs = []
    for _ in range(1 + repeats):  # The first round fills Numba's cache, and does not count.
        expected, script_cost = run_python("-c", SCRIPT, path)
        document, command_cost = run_python("-m", "offprints.bsa_audit", "test", path, *flags)
        (found,) = document["data"]["behaviours"]
        assert {name: found[name] for name in expected} == expected, (found, expected)
        costs.append(script_cost + command_cost)
    return np.median(costs[1:], axis=0)


def command(rows, repeats):
    print(f"\n| {rows:,} rows | Polars and Audit, CPU s | Peak MB | bsa-audit test | MB | Ratio |")
    for name, shift in (("no shift", 0), ("a shift", 0.05)):
        old, new = (np.ravel(side) for side in logits(shift)(np.random.default_rng(0), rows))
        table = pl.DataFrame({"prompt": np.arange(rows), "old": old, "new": new})
        with tempfile.TemporaryDirectory() as folder:
            table.write_csv(path := Path(folder, "scores.csv"), float_precision=6)
            theirs, their_peak, ours, our_peak = command_beside_script(path, repeats)
        cells = f"{theirs:.2f} | {their_peak:.0f} | {ours:.2f} | {our_peak:.0f}"
        print(f"| {name} | {cells} | {ours / theirs:.2f} |")


def write_tables(folder, rows):
    rng = np.random.default_rng(0)
    for name, scores in zip(("old", "new"), logits(0.05)(rng, rows), strict=True):
        table = pl.DataFrame(
            {"id": [f"case-{row}" for row in range(rows)], "score": scores.ravel()}
        )
        table[rng.permutation(rows)].write_csv(folder / f"{name}.csv", float_precision=6)
    return folder / "old.csv", folder / "new.csv", "id", "score"


def write_samples(folder, rows):
    """As lm-evaluation-harness logs a five-shot multiple-choice task: 10 kB a sample."""
    rng, prompt = np.random.default_rng(0), "The following is a question. " * 80
    sample = {
        "doc": {"question": prompt[:300], "choices": list("abcd"), "answer": 0},
        "arguments": {f"gen_args_{i}": {"arg_0": prompt, "arg_1": " A"} for i in range(4)},
        "resps": [[["-1.25", "False"]]] * 4,
        "filtered_resps": [["-1.25", "False"]] * 4,
        "filter": "none",
        "metrics": ["acc"],
    }
    for name, rate in (("old", 0.7), ("new", 0.68)):
        with (folder / f"{name}.jsonl").open("w") as file:
            for row, score in enumerate(rng.random(rows) < rate):
                own = {"doc_id": row, "doc_hash": f"{row:064x}", "acc": float(score)}
                print(json.dumps(sample | own), file=file)
    return folder / "old.jsonl", folder / "new.jsonl", "doc_id", "acc"


def compare(rows, repeats):
    print("\n| Logs | Polars and a t-test, CPU s | Peak MB | bsa-audit compare | MB | Ratio |")
    for name, write, count in (
        ("lm-eval samples", write_samples, 164),
        ("lm-eval samples", write_samples, 14_042),
        ("CSV", write_tables, rows),
    ):
        with tempfile.TemporaryDirectory() as folder:
            arguments, costs = write(Path(folder), count), []
            for _ in range(repeats):
                expected, script_cost = run_python("-c", JOIN_SCRIPT, *arguments)
                line = "-m", "offprints.bsa_audit", "compare", *arguments[:2], "--json"
                document, command_cost = run_python(*line)
                (found,) = document["data"]["metrics"]
                assert abs(found["difference"] - expected["difference"]) < 1e-8, (found, expected)
                costs.append(script_cost + command_cost)
        theirs, their_peak, ours, our_peak = np.median(costs, axis=0)
        cells = f"{theirs:.2f} | {their_peak:.0f} | {ours:.2f} | {our_peak:.0f}"
        print(f"| {count:,} rows of {name} | {cells} | {ours / theirs:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["bettors", "growth", "command", "compare"])
    parser.add_argument("--runs", type=int, default=12, help="of each bettor on each stream")
    parser.add_argument("--rows", type=int, default=10**6, help="of the command's file")
    parser.add_argument("--repeats", type=int, default=3, help="of the command and the script")
    options = parser.parse_args()
    if options.only in (None, "bettors"):
        bettors(options.runs)
    if options.only in (None, "growth"):
        growth()
    if options.only in (None, "command"):
        command(options.rows, options.repeats)
    if options.only in (None, "compare"):
        compare(options.rows, options.repeats)


if __name__ == "__main__":
    main()
