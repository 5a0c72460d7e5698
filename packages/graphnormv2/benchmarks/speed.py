"""The layer beside PyG's GraphNorm, and the basis beside eigensolvers, on one thread.

    python benchmarks/speed.py --data DIR

DIR holds Cora/raw and MUTAG/raw. Both norms are given `batch_size`, which spares a pass over the
batch vector. GraphNormV2 checks its basis in every call, as it does by default.
"""

import argparse
import statistics
import time
import tracemalloc
from pathlib import Path

import numpy as np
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
from offprints.shared.cli.report import print_table

WIDTH, K = 64, 4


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--layer-only", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cora, molecules = load(options.data)
    add, bare = AddSpectralBasis(K), Data(edge_index=cora.edge_index, num_nodes=cora.num_nodes)
    ready, tenfold = add.apply_all(molecules), Batch.from_data_list([bare] * 10)
    cases = {
        "MUTAG, 32 graphs": Batch.from_data_list(ready[:32]),
        "MUTAG, 188 graphs": Batch.from_data_list(ready),
        "MUTAG, 1,880 graphs": Batch.from_data_list(ready * 10),
        "Cora": add(bare),
        "Ten Coras as one graph": add(Data(edge_index=tenfold.edge_index, num_nodes=27_080)),
    }
    print_table(
        ["input", "nodes", "GraphNorm, ms", "ours, ms", "ratio", "peak MiB: theirs, ours"],
        [layer_row(name, data) for name, data in cases.items()],
        title=f"Forward and backward, {WIDTH} channels, k = {K}: medians of interleaved calls",
    )
    if not options.layer_only:
        print_table(
            ["graph", "peer", "peer, s", "ours, s", "largest difference", "our peak MiB"],
            list(basis_rows(cora, molecules)),
            title="The anchored basis",
        )


if __name__ == "__main__":
    main()
