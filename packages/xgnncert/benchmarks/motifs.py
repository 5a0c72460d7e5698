"""How well does `MotifClassifier` label and explain, and do its certificates hold?

    python benchmarks/motifs.py --data DIR

DIR holds the TU-format folders Benzene, FluorideCarbonyl and MUTAG. The fit is not random, so a
seed draws the split: a quarter of each class is tested.
"""

import argparse
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.tu_dataset import find_prefix, part, read_table
from offprints.shared.stats import Estimate
from offprints.xgnncert import MotifClassifier
from offprints.xgnncert._cli.inputs import read_dataset, read_truth
from offprints.xgnncert._cli.load import Encoding
from offprints.xgnncert._math.holdout import balanced_accuracy
from offprints.xgnncert._method.evaluation import precision, true_labels

ADDED = 5  # Random edges that an attack adds, after deleting half of those outside the explanation.
HOUSE = [(0, 1), (1, 2), (2, 3), (3, 4), (0, 4), (1, 4)]


def molecules(folder):
    dataset = read_dataset(folder)
    encoding = Encoding.of(dataset)
    graphs = [encoding.graph(dataset, number) for number in range(len(dataset))]
    bonds = read_table(part(find_prefix(folder), "edge_labels")).integers(1)[:, 0]
    for graph, rows in zip(graphs, dataset.edge_rows, strict=True):
        graph.edge_type = torch.tensor(bonds[rows])
    return graphs, None if folder.name == "MUTAG" else read_truth(folder, dataset)


def planted(count=1000, nodes=25):
    """Trees of identical nodes with a house, or with a ring of five and another of six or more."""
    generator, graphs = np.random.default_rng(0), []
    for number in range(count):
        edges = HOUSE[: 5 + number % 2] + [(generator.integers(n), n) for n in range(5, nodes)]
        if number % 2 == 0:  # As many edges as with a house.
            edges.append(far_pair(edges, nodes, generator))
        edge_index = to_undirected(torch.tensor(edges).T)
        graphs.append(Data(torch.ones(nodes, 1), edge_index, y=torch.tensor([number % 2])))
    return graphs, [set(HOUSE)] * count


def far_pair(edges, nodes, generator):
    steps = np.eye(nodes)
    for u, v in edges:
        steps[u, v] = steps[v, u] = 1
    far = np.argwhere(np.linalg.matrix_power(steps, 4) == 0)
    return tuple(far[generator.integers(len(far))].tolist())


def attacked(graph, explanation, generator):
    """The explanation alone, and with random other edges."""
    pairs = map(tuple, graph.edge_index.T.tolist())
    types = graph.edge_type.tolist() if "edge_type" in graph else [0] * graph.num_edges
    edges = {(u, v): kind for (u, v), kind in zip(pairs, types, strict=True) if u < v}
    alone = {edge: edges[edge] for edge in explanation}
    others = {edge: kind for edge, kind in edges.items() if generator.random() < 0.5}
    for _ in range(ADDED):
        others[tuple(sorted(generator.choice(graph.num_nodes, 2, replace=False).tolist()))] = 0
    for version in (alone, others | alone):
        edge_index, edge_type = torch.tensor(list(version)).T, torch.tensor([*version.values()])
        yield Data(graph.x, edge_index, edge_type=edge_type)


def run_seed(graphs, truths, seed, **options):
    generator, labels = np.random.default_rng(seed), true_labels(graphs)
    classes = [generator.permutation(np.flatnonzero(labels == label)) for label in (0, 1)]
    test = np.concatenate([members[: len(members) // 4] for members in classes])
    began = time.process_time()
    train = [graphs[number] for number in np.setdiff1d(range(len(graphs)), test)]
    model, fitted = MotifClassifier.fit(train, **options), time.process_time()
    certificates = {number: model.certify(graphs[number]) for number in test}
    milliseconds = 1000 * (time.process_time() - fitted) / len(test)
    found = np.array([certificate.label for certificate in certificates.values()])
    explained = {n: set(c.edges) for n, c in certificates.items() if c.label == labels[n] == 1}
    figures = {
        "accuracy": fmean(found == labels[test]),
        "commoner class": max(labels.mean(), 1 - labels.mean()),
        "balanced accuracy": balanced_accuracy(found, labels[test]),
        "certified, and unbroken": fmean(
            all(map(model.predict, attacked(graphs[n], edges, generator)))
            for n, edges in explained.items()
        ),
        "edges in an explanation": fmean(map(len, explained.values())),
        "motifs": len(model.motifs),
        "fit, CPU s": fitted - began,
        "certificate, ms": milliseconds,
    }
    if truths:
        figures["precision"] = fmean(precision(edges, truths[n]) for n, edges in explained.items())
        figures["recall"] = fmean(precision(truths[n], edges) for n, edges in explained.items())
        figures["precision of random edges"] = fmean(
            2 * len(truths[n]) / graphs[n].num_edges for n in explained
        )
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments, tasks = parser.parse_args(), {"Planted house": (planted(), {})}
    torch.set_num_threads(1)
    for name in ("Benzene", "FluorideCarbonyl", "MUTAG"):
        data, options = molecules(arguments.data / name), {"balance": name == "FluorideCarbonyl"}
        tasks[name] = data, options
        tasks[f"{name}, bond types"] = data, options | {"edge_labels": "edge_type"}
    for name, (data, options) in tasks.items():
        runs = [run_seed(*data, seed, **options) for seed in arguments.seeds]
        rows = [[figure, f"{Estimate.of([run[figure] for run in runs]):.3f}"] for figure in runs[0]]
        print_tables([Table([name, "Mean"], rows)])


if __name__ == "__main__":
    main()
