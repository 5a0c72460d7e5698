"""Collect the predicted class and the edge votes of every hybrid of a graph."""

from collections.abc import Generator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.explain import (
    AttentionExplainer,
    ExplainerAlgorithm,
    ExplainerConfig,
    ModelConfig,
)

from offprints.shared.errors import InputError

from .._adapters.dense import ForwardPass
from .._adapters.edge_scores import batched_scores, has_batched_version, single_hybrid_scores
from .._adapters.graph import Graph
from .._adapters.hybrids import Hybrids, pair_means
from .._adapters.model import LogitsModel, frozen_eval
from .._math.partition import BoolArray, IntArray
from .._math.votes import cast_votes
from .ensemble import Ensemble, check_no_nan, predict


@dataclass(frozen=True)
class Scoring:
    """How a hybrid chooses its votes: the best `share` of its pairs, by the scores of `base`."""

    base: ExplainerAlgorithm
    share: float
    seed: int


@dataclass(frozen=True, eq=False)
class Poll:
    """What all hybrids of a graph predicted, scored and voted for.

    Attributes:
        logits: Shape `(hybrids, classes)`.
        target: The class that is explained. Only hybrids that predict it score and vote.
        scores: Shape `(hybrids, pairs)`, and zero where there is no score.
        votes: Of the same shape.
    """

    logits: Tensor
    target: int
    scores: NDArray[np.floating]
    votes: BoolArray

    @cached_property
    def predictions(self) -> IntArray:
        """Each hybrid's class."""
        return self.logits.argmax(dim=1).cpu().numpy()

    @property
    def label(self) -> int:
        """The voted class."""
        return int(np.bincount(self.predictions).argmax())


@contextmanager
def connected(base: ExplainerAlgorithm) -> Generator[None]:
    """Configure a PyG algorithm to explain a graph classifier's logits, and then restore it."""
    names, attributes = ("_explainer_config", "_model_config"), vars(base)
    saved = {name: attributes[name] for name in names if name in attributes}
    # Only hybrids that predict the target vote, so both types of explanation mean the same.
    kind = "model" if isinstance(base, AttentionExplainer) else "phenomenon"
    logits = ModelConfig("multiclass_classification", "graph", "raw")
    try:
        try:
            base.connect(ExplainerConfig(kind, edge_mask_type="object"), logits)
        except ValueError:
            base.connect(ExplainerConfig("model", edge_mask_type="object"), logits)
        yield
    finally:
        for name in names:
            attributes.pop(name, None)
        attributes.update(saved)


def take_poll(
    classifier: Ensemble, graph: Graph, scoring: Scoring | None, target: int | None = None
) -> Poll:
    """Poll the hybrids about `target`, or the voted label. Without `scoring`, none votes."""
    partition, logits, scores, votes = classifier._partition, [], [], []
    base = nullcontext() if scoring is None else connected(scoring.base)
    with torch.inference_mode(False), torch.enable_grad(), frozen_eval(classifier.model), base:
        if target is None:
            target = int(
                predict(classifier._forward_passes(graph)).argmax(dim=1).bincount().argmax()
            )
        for forward_pass in classifier._forward_passes(graph):
            found, matrices = _predict_and_score(classifier, graph, forward_pass, scoring, target)
            agrees = (check_no_nan(found).argmax(dim=1) == target).cpu().numpy()
            held = partition.held(graph.num_nodes, graph.edges, forward_pass.hybrids.numbers)
            voting = held & agrees[:, None]
            logits.append(found)
            scores.append(np.where(voting, pair_means(matrices), 0))
            votes.append(_votes(scores[-1], voting, scoring))
        joined = classifier._checked(torch.cat(logits), graph)
    return Poll(joined, target, np.vstack(scores), np.vstack(votes))


def _predict_and_score(
    classifier: Ensemble,
    graph: Graph,
    forward_pass: ForwardPass,
    scoring: Scoring | None,
    target: int,
) -> tuple[Tensor, Tensor]:
    """The logits of a pass's hybrids, and scores in the shape of their adjacency."""
    numbers, adjacency = forward_pass.hybrids.numbers, forward_pass.hybrids.adjacency
    if scoring is not None and classifier.batched and has_batched_version(scoring.base):
        # Hybrids that will not vote are scored too, or a flip could change the others' shapes.
        could_hold = classifier._partition.could_hold(graph.num_nodes, numbers)
        return batched_scores(scoring.base, forward_pass, target, could_hold, scoring.seed)
    logits = predict([forward_pass])
    scores = torch.zeros_like(adjacency, dtype=torch.promote_types(logits.dtype, torch.float32))
    if scoring is not None:
        voting = (logits.argmax(dim=1) == target) & adjacency.flatten(1).any(dim=1)
        for position in voting.nonzero()[:, 0].tolist():
            hybrid = single_hybrid_pass(classifier, graph, numbers[[position]])
            scores[position] = single_hybrid_scores(scoring.base, hybrid, target, scoring.seed)[0]
    return logits, scores


def _votes(scores: NDArray[np.floating], voting: BoolArray, scoring: Scoring | None) -> BoolArray:
    if scoring is None:
        return np.zeros_like(voting)
    if np.isnan(scores).any():
        raise InputError(
            f"{type(scoring.base).__name__} gave an edge the score NaN, which cannot be ranked. "
            "Lower its learning rate, or use another base explainer."
        )
    return cast_votes(scores, voting, scoring.share)


def single_hybrid_pass(classifier: Ensemble, graph: Graph, number: IntArray) -> ForwardPass:
    """A forward pass of one hybrid, through the model's own layers."""
    hybrid = Hybrids.of(graph, classifier._partition, number)
    return ForwardPass(LogitsModel(classifier.model, list(hybrid.inputs)), hybrid, dense=False)
