"""Measures of a classifier and of an explainer over many graphs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.explain import Explainer

from .._adapters.graph import Graph
from .._adapters.model import frozen_eval
from .._math.bounds import label_radius
from .._math.holdout import balanced_accuracy
from .._math.partition import IntArray, as_pairs
from .attack import run_explainer
from .certificate import Certificate
from .classifier import VotingClassifier

Pairs = set[tuple[int, int]]


@dataclass(frozen=True)
class LabelScores:
    """How a voting classifier labels some graphs.

    Attributes:
        accuracy: The share of right labels.
        balanced_accuracy: Its mean over the classes.
        commonest_class: The accuracy of always naming the commonest class.
        label_radius: The mean number of flips that a label survives.
        same_without_edges: The share of labels that stay when all edges are withheld.
    """

    accuracy: float
    balanced_accuracy: float
    commonest_class: float
    label_radius: float
    same_without_edges: float


def measure_labels(classifier: VotingClassifier, graphs: Sequence[Data]) -> LabelScores:
    """Label the graphs, with their edges and without."""
    sources = [Graph.of(graph["x"], graph["edge_index"], {}) for graph in graphs]
    votes, votes_without_edges = (
        torch.stack([classifier._count_votes(graph) for graph in versions]).cpu()
        for versions in (sources, [graph.flipped(graph.edges) for graph in sources])
    )
    labels, truth = votes.argmax(dim=1).numpy(), true_labels(graphs)
    return LabelScores(
        accuracy=float(np.mean(labels == truth)),
        balanced_accuracy=balanced_accuracy(labels, truth),
        commonest_class=float(np.bincount(truth).max() / len(truth)),
        label_radius=float(np.mean([label_radius(row) for row in votes])),
        same_without_edges=float(np.mean(labels == votes_without_edges.argmax(dim=1).numpy())),
    )


def true_labels(graphs: Sequence[Data]) -> IntArray:
    """The graphs' classes."""
    return np.array([int(graph["y"]) for graph in graphs])


def plain_labels(model: torch.nn.Module, graphs: Sequence[Data]) -> IntArray:
    """A model's classes for whole graphs, without voting."""
    batch = Batch.from_data_list(list(graphs))
    with frozen_eval(model):
        return model(batch["x"], batch["edge_index"], batch["batch"]).argmax(dim=1).cpu().numpy()


def explained_edges(explainer: Explainer, graph: Data, k: int, seed: int) -> Pairs:
    """The `k` best edges of any explainer."""
    source = Graph.of(graph["x"], graph["edge_index"], {})
    return set(as_pairs(run_explainer(explainer, source, k, seed, {}).chosen, source.num_nodes))


def certify(explainer: Explainer, graph: Data) -> Certificate:
    """The certificate of a certified explainer."""
    return explainer(graph["x"], graph["edge_index"])["certificate"]


def precision(edges: Pairs, truth: Pairs) -> float:
    """The share of an explanation's edges that are true."""
    return len(edges & truth) / max(1, len(edges))
