"""A release of a million rows from each kind of source, beside a peer that only reads or counts."""

import gzip
import json
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from posets import funnel, nhis, taxonomy, valid_records

from offprints.poset_knorm import Mechanism, Poset

PEAK = """
from offprints.poset_knorm import Mechanism, Poset
release = Mechanism(Poset.load("poset.json"), epsilon=1e9).release({!r}, person={!r})
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
print([list(release.counts.values()), int(peak.split()[1])])
"""


def medians(functions, repeats):
    """Milliseconds, with the functions taking turns."""
    times = [[] for _ in functions]
    for _ in range(repeats):
        for milliseconds, function in zip(times, functions, strict=True):
            start = time.perf_counter()
            function()
            milliseconds.append(1000 * (time.perf_counter() - start))
    return [statistics.median(milliseconds) for milliseconds in times]


def compare(name, poset, records, truth, peer_name, peer, repeats=7, **options):
    exact = Mechanism(poset, epsilon=1e9).release(records, **options).counts
    assert exact == truth, name
    mechanism = Mechanism(poset, epsilon=1)
    ours = [partial(step, records, **options) for step in (mechanism.release, mechanism.load)]
    release, load, theirs = medians([*ours, peer], repeats)
    cells = f"{release:.1f} | {load:.1f} | {peer_name} | {theirs:.1f} | {release / theirs:.2f}"
    print(f"| {name} | {cells} |", flush=True)


def categories(rows, seed):
    poset = taxonomy("many")
    leaves = np.array([u for u, _ in poset.implies], dtype=object)
    cells = leaves[np.random.default_rng(seed).integers(len(leaves), size=rows)]
    truth = dict.fromkeys(poset.elements, 0) | pd.Series(cells).value_counts().to_dict()
    for leaf, parent in poset.implies:
        truth[parent] += truth[leaf]
    for dtype in ("str", "object", "category"):
        frame = pd.DataFrame({"category": pd.Series(cells, dtype=dtype)})
        for per_record in ("one_leaf", "many"):
            name = f"500 categories, {dtype}, {per_record}"
            peer = frame["category"].value_counts
            compare(name, taxonomy(per_record), frame, truth, "value_counts", peer, repeats=15)


def named_survey():
    poset = nhis(3)
    return Poset([f"q{u}" for u in poset.elements], [(f"q{u}", f"q{v}") for u, v in poset.implies])


def frames(rows, seed):
    """The frames have gaps in place of a tenth of the noes."""
    poset = named_survey()
    records = valid_records(poset, rows, seed)
    truth = dict(zip(poset.elements, records.sum(axis=0).tolist(), strict=True))
    gaps = ~records & (np.random.default_rng(seed + 1).random(records.shape) < 0.1)
    for dtype, nullable in ((np.int64, "Int64"), (np.bool_, "boolean")):
        plain = {name: records[:, at].astype(dtype) for at, name in enumerate(poset.elements)}
        frame = pd.DataFrame(plain).astype(nullable).mask(gaps).copy()
        sources = {"pandas": frame, "Arrow": pa.table(frame), "Polars": pl.from_pandas(frame)}
        peer = partial(Mechanism(poset, epsilon=1).release, plain)
        for name, source in sources.items():
            compare(f"{name}, {nullable}", poset, source, truth, "NumPy columns", peer, repeats=15)


def files(rows, seed, folder):
    poset, rng = named_survey(), np.random.default_rng(seed)
    records = valid_records(poset, rows, seed)
    truth = dict(zip(poset.elements, records.sum(axis=0).tolist(), strict=True))
    digits = pl.DataFrame(records.astype(np.int8), schema=list(poset.elements))
    words = digits.select(pl.all().replace_strict({0: "No", 1: "Yes"}))
    path = folder / "rows.csv"
    for name, frame, quotes in (
        ("0 and 1", digits, "necessary"),
        ("Yes and No", words, "necessary"),
        ("quoted Yes and No", words, "always"),
    ):
        frame.with_row_index("id").write_csv(path, quote_style=quotes)
        compare(f"CSV, {name}", poset, path, truth, "read_csv", partial(pl.read_csv, path), 5)
    packed, parquet = folder / "rows.csv.gz", folder / "rows.parquet"
    packed.write_bytes(gzip.compress(digits.with_row_index("id").write_csv().encode(), 1))
    compare("CSV, gzipped", poset, packed, truth, "read_csv", partial(pl.read_csv, packed), 5)
    digits.write_parquet(parquet)
    compare("Parquet", poset, parquet, truth, "read_parquet", partial(pl.read_parquet, parquet), 5)

    numbers = pl.DataFrame({name: rng.gamma(2, 4, rows).round(4) for name in "xyz"})
    numbers.write_csv(path)
    curves = Poset.from_thresholds({name: range(16) for name in "xyz"})
    truth = {f"{name}>={t}": int((numbers[name] >= t).sum()) for name in "xyz" for t in range(16)}
    compare("CSV, decimals", curves, path, truth, "read_csv", partial(pl.read_csv, path), 5)


def events(rows, seed):
    poset, rng = funnel(), np.random.default_rng(seed)
    steps, users = rng.choice(4, rows, p=[0.7, 0.2, 0.07, 0.03]), rng.integers(rows // 4, size=rows)
    deepest = pd.Series(steps).groupby(users).max()
    truth = {name: int((deepest >= step).sum()) for step, name in enumerate(poset.elements)}
    for name, ids in (("whole numbers", users), ("text", np.char.add("u", users.astype(str)))):
        frame = pd.DataFrame({"user": ids, "event": np.array(poset.elements)[steps]})

        def peer(frame=frame):
            return frame.drop_duplicates()["event"].value_counts()

        name = f"Events, ids as {name}"
        compare(name, poset, frame, truth, "drop_duplicates", peer, 3, person="user")


def time_sources(rows, seed, folder):
    print(f"\n| {rows:,} rows | Release, ms | Of that, loading | Peer | Its ms | Ratio |")
    categories(rows, seed)
    frames(rows, seed)
    files(rows, seed, folder)
    events(rows, seed)


def measure_memory(rows, folder):
    """Each in a process of its own, so the time includes the imports. A person has ten rows."""
    poset, block = named_survey(), 100_000
    sections = {"elements": poset.elements, "implies": poset.implies}
    (folder / "poset.json").write_text(json.dumps(sections))
    records = valid_records(poset, block)
    frame = pl.DataFrame(records.astype(np.int8), schema=list(poset.elements))
    frame = pl.concat([frame] * (rows // block)).with_columns(id=pl.int_range(rows) // 10)
    frame.write_csv(folder / "rows.csv")
    frame.write_parquet(folder / "rows.parquet")
    merged = records.reshape(-1, 10, len(poset)).any(axis=1)
    for file, person in (("rows.csv", None), ("rows.parquet", None), ("rows.csv", "id")):
        start = time.perf_counter()
        code = PEAK.format(file, person)
        counts, peak = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=folder))
        seconds = time.perf_counter() - start
        assert counts == ((merged if person else records).sum(axis=0) * (rows // block)).tolist()
        print(f"| {rows:,} | {file} | {person} | {seconds:.1f} | {peak / 1024:.0f} |", flush=True)
