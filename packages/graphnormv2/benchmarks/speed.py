"""The layer beside PyG's GraphNorm, the basis beside eigensolvers, and the command beside a script.

    python benchmarks/speed.py --data DIR [--only layer|basis]
    python benchmarks/speed.py --only command

DIR holds Cora/raw and MUTAG/raw. Both norms are given `batch_size`, which spares a pass over the
batch vector. GraphNormV2 checks its basis in every call, as it does by default. The script reads
the tables with Polars, checks nothing, and calls `probe` on the command's model. That model is
shallow, so that the reading counts. Torch has one thread throughout.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
import torch
from scipy import sparse
from scipy.sparse.linalg import eigsh
from sets import load
from torch.profiler import ProfilerActivity, profile
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphNorm
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_undirected

from offprints.graphnormv2 import AddSpectralBasis, GraphNormV2, spectral_basis
from offprints.shared.cli.report import Table, print_tables

WIDTH, K = 64, 4
MODEL = """
from torch_geometric.nn import GCN

def build(features):
    return GCN(features, 32, 3)
"""
SCRIPT = """
import json, sys
from dataclasses import astuple
import polars as pl, torch
from torch_geometric.data import Data
from net import build
from offprints.graphnormv2 import probe

edges = pl.read_csv(sys.argv[1])
ends = pl.concat([edges["source"], edges["target"]])
if ends.dtype == pl.String:
    ends = ends.cast(pl.Enum(ends.unique())).to_physical()
ends = ends.cast(pl.Int64).to_torch().view(2, -1)
data = Data(edge_index=torch.cat([ends, ends.flip(0)], dim=1))
if len(sys.argv) > 2:
    data.x = pl.read_csv(sys.argv[2]).drop("node").to_torch().float()
    data.edge_weight = edges["weight"].to_torch().float().repeat(2)
else:
    degrees = data.edge_index[0].bincount()
    data.x = torch.stack([torch.ones(len(degrees)), degrees.log1p()], dim=1)
torch.manual_seed(0)
found = probe(build(data.x.shape[1]), data)
print(json.dumps([astuple(measure) for measure in found.measures]))
"""
# A process's peak memory starts at its parent's, so a small parent starts the one that is measured.
LAUNCHER = """
import resource, subprocess, sys

subprocess.run([sys.executable, *sys.argv[1:]])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, file=sys.stderr)
"""


def timed(run, repeats=1):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds)


def peak_mib(run):
    """The most that torch's tensors took at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return np.cumsum(changes).max() / 2**20


def layer_row(name, data):
    x, upstream = torch.randn(2, data.num_nodes, WIDTH)
    x, size = x.clone().requires_grad_(), None if data.batch is None else data.num_graphs

    def step(norm, **more):
        def run():
            y = norm(x, data.batch, size, **more)
            return y.detach(), torch.autograd.grad(y, [x, *norm.parameters()], upstream)[0]

        return run

    theirs, ours = step(GraphNorm(WIDTH)), step(GraphNormV2(WIDTH, K), basis=data.basis)
    torch.testing.assert_close(ours(), theirs(), atol=1e-3, rtol=1e-3)
    rounds = min(200, max(25, 400_000 // data.num_nodes))
    times = np.array([(timed(theirs)[1], timed(ours)[1]) for _ in range(rounds)]) * 1000
    slow, fast = np.median(times, axis=0)
    memory = f"{peak_mib(theirs):.1f}, {peak_mib(ours):.1f}"
    return name, f"{data.num_nodes:,}", f"{slow:.2f}", f"{fast:.2f}", f"{fast / slow:.2f}", memory


def operator(data):
    ones = torch.ones(data.num_edges, dtype=torch.float64)
    edges, weights = gcn_norm(data.edge_index, ones, data.num_nodes)
    return sparse.csr_array((weights.numpy(), tuple(edges.numpy().astype(np.int32))))


def dense_columns(data):
    """The anchored columns, from all the eigenvectors."""
    values, vectors = np.linalg.eigh(operator(data).toarray())
    spaces = np.split(np.arange(len(values)), np.flatnonzero(np.diff(values) > 1e-8) + 1)
    spaces.sort(key=lambda space: -abs(values[space[0]] + 1e-8))
    parts = (vectors[:, space] @ vectors[:, space].sum(0) / len(values) ** 0.5 for space in spaces)
    kept = (part for part in parts if np.linalg.norm(part) >= 1e-7)
    return np.column_stack([next(kept, np.zeros(len(values))) for _ in range(K)])


def traced_mib(run):
    """The most that NumPy's arrays took at once."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def basis_row(name, peer, theirs, ours, error, repeats):
    (expected, slow), (found, fast) = timed(theirs), timed(ours, repeats)
    difference = error(expected, found)
    assert difference < 1e-6, difference
    return name, peer, f"{slow:.3f}", f"{fast:.3f}", f"{difference:.0e}", f"{traced_mib(ours):.0f}"


def basis_rows(cora, molecules):
    yield basis_row(
        "Cora",
        "dense eigh",
        lambda: dense_columns(cora),
        lambda: spectral_basis(cora.edge_index, cora.num_nodes).basis[:, :K].numpy(),
        lambda expected, found: np.abs(expected - found).max(),
        repeats=9,
    )
    yield basis_row(
        "MUTAG",
        "eigh, graph by graph",
        lambda: np.vstack([dense_columns(graph) for graph in molecules]),
        lambda: torch.cat([graph.basis for graph in AddSpectralBasis().apply_all(molecules)]),
        lambda expected, found: np.abs(expected - found[:, :K].numpy()).max(),
        repeats=9,
    )
    nodes = 100_000
    large = Data(edge_index=to_undirected(torch.randint(nodes, (2, 10**6))), num_nodes=nodes)
    yield basis_row(
        "Random, a million edges",
        "eigsh",
        lambda: np.sort(eigsh(operator(large), K, ncv=40, tol=1e-8)[0])[::-1],
        lambda: spectral_basis(large.edge_index, nodes).eigenvalues[0].numpy(),
        lambda expected, found: np.abs(expected - found).max(),
        repeats=1,
    )


def random_tables(rows, nodes, *, with_features):
    """Distinct edges. With features they are weighted, and otherwise the nodes' names are texts."""
    rng = np.random.default_rng(0)
    source, target = rng.integers(nodes, size=(2, rows + rows // 10))
    edges = pl.DataFrame({"source": source, "target": target})
    pair = pl.min_horizontal("source", "target") * nodes + pl.max_horizontal("source", "target")
    edges = edges.filter(pair.is_first_distinct(), pl.col("source") != pl.col("target")).head(rows)
    if not with_features:
        return [edges.select(pl.format("user{}", name).alias(name) for name in edges.columns)]
    features = {f"f{index}": rng.normal(size=nodes) for index in range(8)}
    edges = edges.with_columns(weight=rng.uniform(0.5, 2, len(edges)))
    return [edges, pl.DataFrame({"node": np.arange(nodes), **features})]


def run_python(folder, *arguments):
    """The JSON that a process prints, and its CPU seconds and peak MB."""
    launch = [sys.executable, "-c", LAUNCHER, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(launch, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), [float(word) for word in done.stderr.split()[-2:]]


def command_row(name, tables, repeats):
    script = ["-c", SCRIPT, "edges.csv"]
    command = ["-m", "offprints.graphnormv2", "probe", "edges.csv", "--model", "net.py:build"]
    if len(tables) == 2:
        script += ["nodes.csv"]
        command += ["--features", "nodes.csv"]
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.py").write_text(MODEL)
        for table, file in zip(tables, ("edges.csv", "nodes.csv"), strict=False):
            table.write_csv(Path(folder, file), float_precision=4)
        for _ in range(repeats):
            expected, script_cost = run_python(folder, *script)
            document, command_cost = run_python(folder, *command, "--json")
            layers = document["data"]["layers"]
            found = [[layer[key] for key in ("mu", "share", "rank", "energy")] for layer in layers]
            np.testing.assert_allclose(found, expected, rtol=1e-4)
            costs.append(script_cost + command_cost)
    theirs, their_peak, ours, our_peak = np.median(costs, axis=0)
    memory = f"{their_peak:.0f}, {our_peak:.0f}"
    return name, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}", memory


def command_table(rows, repeats):
    cases = {
        "numbered nodes, features, weights": random_tables(rows, rows // 10, with_features=True),
        "named nodes, edges only": random_tables(rows, rows // 10, with_features=False),
    }
    return Table(
        ["input", "Polars and probe, CPU s", "the command", "ratio", "peak MB: theirs, ours"],
        [command_row(name, tables, repeats) for name, tables in cases.items()],
        title=f"A GCN of 3 layers on {rows:,} edges and {rows // 10:,} nodes, as whole processes",
    )


def layer_table(cora, molecules):
    add, bare = AddSpectralBasis(K), Data(edge_index=cora.edge_index, num_nodes=cora.num_nodes)
    ready, tenfold = add.apply_all(molecules), Batch.from_data_list([bare] * 10)
    cases = {
        "MUTAG, 32 graphs": Batch.from_data_list(ready[:32]),
        "MUTAG, 188 graphs": Batch.from_data_list(ready),
        "MUTAG, 1,880 graphs": Batch.from_data_list(ready * 10),
        "Cora": add(bare),
        "Ten Coras as one graph": add(Data(edge_index=tenfold.edge_index, num_nodes=27_080)),
    }
    return Table(
        ["input", "nodes", "GraphNorm, ms", "ours, ms", "ratio", "peak MiB: theirs, ours"],
        [layer_row(name, data) for name, data in cases.items()],
        title=f"Forward and backward, {WIDTH} channels, k = {K}: medians of interleaved calls",
    )


def basis_table(cora, molecules):
    return Table(
        ["graph", "peer", "peer, s", "ours, s", "largest difference", "our peak MiB"],
        list(basis_rows(cora, molecules)),
        title="The anchored basis",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="for the layer and the basis")
    parser.add_argument("--only", choices=["layer", "basis", "command"])
    parser.add_argument("--rows", type=int, default=10**6, help="of the command's file of edges")
    parser.add_argument("--repeats", type=int, default=3, help="of the command and the script")
    options = parser.parse_args()
    if options.only != "command" and not options.data:
        parser.error("give --data, or --only command")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for part, make_table in (("layer", layer_table), ("basis", basis_table)):
        if options.only in (None, part):
            print_tables([make_table(*load(options.data))])
    if options.only in (None, "command"):
        print_tables([command_table(options.rows, options.repeats)])


if __name__ == "__main__":
    main()
