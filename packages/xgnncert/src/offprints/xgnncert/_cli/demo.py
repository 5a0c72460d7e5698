"""The demo: generated graphs with a known motif, and one GNN explained with and without voting."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.explain import Explainer
from torch_geometric.utils import to_undirected

from offprints.shared.progress import note, tracker

from .._adapters.gradient import EdgeGradient
from .._method.attack import search_attack
from .._method.certificate import Certificate
from .._method.classifier import VotingClassifier
from .._method.evaluation import (
    Pairs,
    certify,
    explained_edges,
    measure_labels,
    plain_labels,
    precision,
    true_labels,
)
from .._method.explainer import CertifiedExplainer, edge_explainer
from .._method.inspection import structure_use
from .._method.training import train_on_hybrids
from .load import Network

TRAIN, TEST, ATTACKED, TRIES = 400, 100, 20, 80
RING, NODES, COLOURS, FLIPS = 6, 18, 5, 2


@dataclass(frozen=True)
class Arm:
    """The results with or without voting. `kept` and `certified` count edges after the attack."""

    method: str
    accuracy: float
    precision: float
    kept: float
    certified: float | None


@dataclass(frozen=True)
class Demo:
    """The results of both arms, and how much the voting one depends on the edges."""

    task: str
    flips: int
    k: int
    plain: Arm
    voting: Arm
    tried: int
    violations: int
    same_label_without_edges: float
    same_edges_without_edges: float
    example: Certificate


def ringed_tree(generator: np.random.Generator) -> tuple[Data, Pairs]:
    """A tree of random colours with a ring whose colour is the label, and the ring's edges."""
    label = int(generator.integers(2))
    ring = [(node, (node + 1) % RING) for node in range(RING)]
    tree = [(node, generator.integers(node)) for node in range(RING, NODES)]
    others = generator.choice(COLOURS, NODES - RING, p=[0.05, 0.05, 0.3, 0.3, 0.3])
    order = generator.permutation(NODES)
    x = torch.empty(NODES, COLOURS)
    x[order] = torch.eye(COLOURS)[[label] * RING + others.tolist()]
    edges = order[np.array(ring + tree)]
    graph = Data(x, to_undirected(torch.tensor(edges.T)), y=torch.tensor([label]))
    return graph, {(min(edge), max(edge)) for edge in edges[:RING].tolist()}


def run_demo(seed: int) -> Demo:
    """Train both classifiers, and explain and attack them on new graphs."""
    generator = np.random.default_rng(seed)
    train = [ringed_tree(generator)[0] for _ in range(TRAIN)]
    test = [ringed_tree(generator) for _ in range(TEST)]
    graphs, cases = [graph for graph, _ in test], test[:ATTACKED]
    note("Training two GCNs: one on the graphs, and one on their hybrids too.")
    usual, voter = (VotingClassifier(Network(COLOURS, 2, seed=seed), seed=seed) for _ in range(2))
    train_on_hybrids(usual, train, hybrids=0, seed=seed)
    train_on_hybrids(voter, train, seed=seed)
    plain = edge_explainer(usual.model, EdgeGradient())
    voting = edge_explainer(voter, CertifiedExplainer(EdgeGradient(), k=RING))
    certificates = [certify(voting, graph) for graph, _ in cases]
    uses = [structure_use(voting, graph["x"], graph["edge_index"]) for graph, _ in cases]
    labels = measure_labels(voter, graphs)
    accuracy = fmean(plain_labels(usual.model, graphs) == true_labels(graphs))
    plain_scores, _, _ = _attack(plain, cases, seed, "without voting")
    voting_scores, tried, violations = _attack(voting, cases, seed, "with voting")
    certified = fmean(certificate.edges_kept(FLIPS) for certificate in certificates)
    return Demo(
        task=f"The colour of a ring of {RING} edges decides the class of a graph of {NODES} nodes.",
        flips=FLIPS,
        k=RING,
        plain=Arm("without voting", accuracy, *plain_scores, None),
        voting=Arm("with voting", labels.accuracy, *voting_scores, certified),
        tried=tried,
        violations=violations,
        same_label_without_edges=labels.same_without_edges,
        same_edges_without_edges=fmean(use.shared_edges for use in uses),
        example=certificates[0],
    )


def _attack(
    explainer: Explainer, cases: list[tuple[Data, Pairs]], seed: int, name: str
) -> tuple[tuple[float, float], int, int]:
    """The mean precision and edges kept, the number of graphs tried, and that of violations."""
    precisions, attacks = [], []
    with tracker(f"Attacks {name}") as update:
        for graph, ring in cases:
            update(len(attacks), len(cases))
            precisions.append(precision(explained_edges(explainer, graph, RING, seed), ring))
            x, edge_index = graph["x"], graph["edge_index"]
            attacks.append(
                search_attack(explainer, x, edge_index, flips=FLIPS, k=RING, tries=TRIES, seed=seed)
            )
    kept = fmean(min(attack.kept, default=RING) for attack in attacks)
    violations = sum(attack.violation is not None for attack in attacks)
    return (fmean(precisions), kept), sum(attack.tried for attack in attacks), violations
