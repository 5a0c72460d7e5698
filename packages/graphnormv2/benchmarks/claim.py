"""Do norms and initial residuals keep deep GCNs accurate, and does GraphNormV2 lead the norms?

    python benchmarks/claim.py --data DIR [--out DIR] [--quick]

DIR holds Cora/raw and MUTAG/raw. Cora has its public split, and MUTAG a new one for each seed.
Finished runs are kept in --out, so the same command resumes. Nothing is tuned for any norm; the
numbers of epochs are those of a pilot on seed 100.
"""

import argparse
import statistics
from pathlib import Path

import torch
from sets import load
from torch_geometric.data import Batch, Data

from offprints.graphnormv2 import AddSpectralBasis, GraphNormV2, Recipe, compare
from offprints.graphnormv2._cli.plot import draw_accuracies
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.progress import tracker

NORMS = ("none", "batch", "pair", "graph", "graphnormv2", "orthonormal", "residual")
EPOCHS = {"Cora": 150, "MUTAG": 100}


def renumbering(molecules):
    """On how many graphs the output changes when the nodes are renumbered, with a random tau."""
    torch.manual_seed(0)
    norm = GraphNormV2(8).double().requires_grad_(False)
    norm.tau.normal_()
    graphs, twins, orders = [], [], []
    for molecule in molecules:
        x, order = torch.randn(molecule.num_nodes, 8).double(), torch.randperm(molecule.num_nodes)
        graphs.append(Data(x=x, edge_index=molecule.edge_index))
        twins.append(Data(x=x[order], edge_index=order.argsort()[molecule.edge_index]))
        orders.append(order)
    for kind in ("anchored", "orthonormal"):
        first, second = (
            [
                norm(graph.x, basis=graph.basis)
                for graph in AddSpectralBasis(kind=kind).apply_all(data_set)
            ]
            for data_set in (graphs, twins)
        )
        errors = [
            (a[order] - b).abs().max() for a, b, order in zip(first, second, orders, strict=True)
        ]
        yield kind, sum(int(error > 1e-6) for error in errors), f"{max(errors):.0e}"


def report(name, found):
    depths, last = found.depths, found.depths[-1]

    def deepest(norm, field):
        values = [
            getattr(run, field) for run in found.runs if (run.norm, run.depth) == (norm, last)
        ]
        return "" if None in values else f"{statistics.median(values):.3g}"

    table = Table(
        ["norm", *(f"depth {depth}" for depth in depths), "share", "departure", "best epoch"],
        [
            [norm, *(f"{found.accuracy(norm, depth):.3f}" for depth in depths)]
            + [deepest(norm, field) for field in ("share", "departure", "epoch")]
            for norm in NORMS
        ],
        title=f"{name}: test accuracy with 95% intervals, and medians at depth {last}",
        footer=f"Runs that diverged: {sum(run.diverged for run in found.runs)}.",
    )
    print_tables([table])
    table = Table(
        ["graphnormv2 minus", *(f"depth {depth}" for depth in depths)],
        [
            [norm, *(f"{found.lead('graphnormv2', norm, depth):.3f}" for depth in depths)]
            for norm in NORMS
            if norm != "graphnormv2"
        ],
    )
    print_tables([table])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/graphnormv2-claim"))
    parser.add_argument("--quick", action="store_true", help="two seeds, and depths 2 and 20")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cora, molecules = load(options.data)
    table = Table(
        ["basis", "graphs that change", "largest change"],
        list(renumbering(molecules)),
        title=f"Renumbering the nodes of MUTAG's {len(molecules)} graphs",
    )
    print_tables([table])
    comparisons = {}
    for name, data in {"Cora": cora, "MUTAG": Batch.from_data_list(molecules)}.items():
        with tracker(name) as progress:
            comparisons[name] = compare(
                data,
                norms=NORMS,
                depths=(2, 20) if options.quick else (2, 8, 20),
                seeds=range(2 if options.quick else 10),
                recipe=Recipe(epochs=EPOCHS[name]),
                cache=options.out / "cache",
                progress=progress,
            )
        report(name, comparisons[name])
    draw_accuracies(comparisons, options.out / "claim.png")


if __name__ == "__main__":
    main()
