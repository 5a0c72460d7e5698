"""Two questions to ask of a certified explainer: is it isolated, and does it look at the edges?"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch_geometric.explain import Explainer

from offprints.shared.exports import public

from .._adapters.graph import one_graph
from .._math.partition import as_pairs
from .._math.votes import top_edges
from .classifier import VotingClassifier
from .explainer import certified_parts
from .isolation import Audit, audit
from .poll import take_poll


def audit_isolation(
    subject: Explainer | VotingClassifier, x: Tensor, edge_index: Tensor, **inputs: Any
) -> Audit:
    """Flip many pairs, and check that only the hybrids of their groups answer otherwise.

    `VotingClassifier` and `CertifiedExplainer` do this by themselves on some graphs, and raise an
    error. This audits any graph, and returns what it found.

    Args:
        subject: An `Explainer` with a `CertifiedExplainer`, or a classifier for its model alone.
        x: A graph's node features.
        edge_index: Its edges.
        inputs: The model's further inputs.
    """
    if isinstance(subject, VotingClassifier):
        classifier, scoring = subject, None
    else:
        classifier, algorithm = certified_parts(subject)
        scoring = algorithm._scoring()
    graph = one_graph(x, edge_index, inputs)
    return audit(classifier, graph, scoring, take_poll(classifier, graph, scoring))


@public
@dataclass(frozen=True)
class StructureUse:
    """A graph's label and explanation, beside those from hybrids that hold padding only.

    If they agree, the certificate is large because the model goes by the node features.

    Attributes:
        label: The voted label.
        label_without_edges: The same with all edges withheld.
        hybrids_changed: How many hybrids then predict another class.
        edges: The explanation.
        edges_without_edges: The graph's best edges by the votes that are then cast for `label`.
    """

    label: int
    label_without_edges: int
    hybrids_changed: int
    edges: tuple[tuple[int, int], ...]
    edges_without_edges: tuple[tuple[int, int], ...]

    @property
    def shared_edges(self) -> int:
        """How many edges the two explanations have in common."""
        return len(set(self.edges) & set(self.edges_without_edges))


def structure_use(
    explainer: Explainer, x: Tensor, edge_index: Tensor, **inputs: Any
) -> StructureUse:
    """Find how much of a graph's label and explanation is owed to its edges.

    Args:
        explainer: An `Explainer` with a `CertifiedExplainer`.
        x: A graph's node features.
        edge_index: Its edges.
        inputs: The model's further inputs.
    """
    classifier, algorithm = certified_parts(explainer)
    graph, scoring = one_graph(x, edge_index, inputs), algorithm._scoring()
    with_edges = take_poll(classifier, graph, scoring)
    without_edges = take_poll(classifier, graph.flipped(graph.edges), scoring, with_edges.target)
    edges, edges_without_edges = (
        as_pairs(top_edges(poll.votes.sum(axis=0), graph.edges, algorithm.k), graph.num_nodes)
        for poll in (with_edges, without_edges)
    )
    changed = int((with_edges.predictions != without_edges.predictions).sum())
    return StructureUse(with_edges.label, without_edges.label, changed, edges, edges_without_edges)
