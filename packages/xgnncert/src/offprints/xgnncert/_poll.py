"""Ask all hybrids of a graph for their class and their votes."""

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

from ._classifier import VotingClassifier, predict, without_nan
from ._dense import Pass
from ._graph import Graph
from ._hybrids import Hybrids, pair_means
from ._model import Logits, borrowed
from ._partition import Flags, Numbers
from ._scores import has_twin, scores_alone, scores_together
from ._votes import cast_votes


@dataclass(frozen=True)
class Scoring:
    """How a hybrid chooses its votes: the best `share` of its pairs, by the scores of `base`."""

    base: ExplainerAlgorithm
    share: float
    seed: int


@dataclass(frozen=True, eq=False)
class Poll:
    """All hybrids' answers.

    Attributes:
        logits: Shape `(hybrids, classes)`.
        target: The class that is explained. Only hybrids that predict it score and vote.
        scores: Shape `(hybrids, pairs)`, and zero where there is no score.
        votes: Of the same shape.
    """

    logits: Tensor
    target: int
    scores: NDArray[np.floating]
    votes: Flags

    @cached_property
    def predictions(self) -> Numbers:
        """Each hybrid's class."""
        return self.logits.argmax(dim=1).cpu().numpy()

    @property
    def label(self) -> int:
        """The voted class."""
        return int(np.bincount(self.predictions).argmax())


@contextmanager
def connected(base: ExplainerAlgorithm) -> Generator[None]:
    """Let an algorithm explain a graph's logits, and then give it its own settings back."""
    names, attributes = ("_explainer_config", "_model_config"), vars(base)
    own = {name: attributes[name] for name in names if name in attributes}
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
        attributes.update(own)


def take_poll(
    classifier: VotingClassifier, graph: Graph, scoring: Scoring | None, target: int | None = None
) -> Poll:
    """Poll the hybrids about `target`, or the voted label. Without `scoring`, none votes."""
    partition, logits, scores, votes = classifier._partition, [], [], []
    base = nullcontext() if scoring is None else connected(scoring.base)
    with torch.inference_mode(False), torch.enable_grad(), borrowed(classifier.model), base:
        if target is None:
            target = int(predict(classifier._passes(graph)).argmax(dim=1).bincount().argmax())
        for run in classifier._passes(graph):
            found, matrices = _ask(classifier, graph, run, scoring, target)
            agrees = (without_nan(found).argmax(dim=1) == target).cpu().numpy()
            held = partition.held(graph.num_nodes, graph.edges, run.hybrids.numbers)
            voting = held & agrees[:, None]
            logits.append(found)
            scores.append(np.where(voting, pair_means(matrices), 0))
            votes.append(_votes(scores[-1], voting, scoring))
    return Poll(torch.cat(logits), target, np.vstack(scores), np.vstack(votes))


def _ask(
    classifier: VotingClassifier, graph: Graph, run: Pass, scoring: Scoring | None, target: int
) -> tuple[Tensor, Tensor]:
    """The logits of a pass's hybrids, and scores in the shape of their adjacency."""
    numbers, adjacency = run.hybrids.numbers, run.hybrids.adjacency
    if scoring is not None and classifier.batched and has_twin(scoring.base):
        # Hybrids that will not vote are scored too, or a flip could change the others' shapes.
        could_hold = classifier._partition.could_hold(graph.num_nodes, numbers)
        return scores_together(scoring.base, run, target, could_hold, scoring.seed)
    logits = predict([run])
    scores = torch.zeros_like(adjacency, dtype=torch.promote_types(logits.dtype, torch.float32))
    if scoring is not None:
        voting = (logits.argmax(dim=1) == target) & adjacency.flatten(1).any(dim=1)
        for place in voting.nonzero()[:, 0].tolist():
            hybrid = alone(classifier, graph, numbers[[place]])
            scores[place] = scores_alone(scoring.base, hybrid, target, scoring.seed)[0]
    return logits, scores


def _votes(scores: NDArray[np.floating], voting: Flags, scoring: Scoring | None) -> Flags:
    if scoring is None:
        return np.zeros_like(voting)
    if np.isnan(scores).any():
        raise InputError(
            f"{type(scoring.base).__name__} gave an edge the score NaN, which cannot be ranked. "
            "Lower its learning rate, or use another base explainer."
        )
    return cast_votes(scores, voting, scoring.share)


def alone(classifier: VotingClassifier, graph: Graph, number: Numbers) -> Pass:
    """One hybrid, for the model's own code."""
    hybrid = Hybrids.of(graph, classifier._partition, number)
    return Pass(Logits(classifier.model, list(hybrid.inputs)), hybrid, dense=False)
