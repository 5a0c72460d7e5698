"""Ask all hybrids of a graph for their class and their votes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.explain import ExplainerAlgorithm

from offprints.shared.errors import InputError

from ._classifier import VotingClassifier, predict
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


def take_poll(
    classifier: VotingClassifier, graph: Graph, scoring: Scoring | None, target: int | None = None
) -> Poll:
    """Poll the hybrids about `target`, or the voted label. Without `scoring`, none votes."""
    with torch.inference_mode(False), torch.enable_grad(), borrowed(classifier.model):
        passes = classifier._passes(graph)
        first = next(passes)
        # All passes together would hold every hybrid's edges, so only a lone one is kept.
        lone = [first] if len(first.hybrids.numbers) == classifier.groups else []
        logits = torch.cat([predict([first])] + ([] if lone else [predict(passes)]))
        predictions = logits.argmax(dim=1).cpu().numpy()
        target = int(np.bincount(predictions).argmax()) if target is None else target
        voting = classifier._partition.held(graph.num_nodes, graph.edges)
        voting &= (predictions == target)[:, None] & (scoring is not None)
        dtype = np.float64 if logits.dtype == torch.float64 else np.float32
        scores, votes = np.zeros(voting.shape, dtype), np.zeros_like(voting)
        if scoring is not None:
            for rows, found in _scores(classifier, graph, scoring, target, voting, lone):
                scores[rows] = _checked(np.where(voting[rows], pair_means(found), 0), scoring)
                votes[rows] = cast_votes(scores[rows], voting[rows], scoring.share)
    return Poll(logits, target, scores, votes)


def _scores(
    classifier: VotingClassifier,
    graph: Graph,
    scoring: Scoring,
    target: int,
    voting: Flags,
    ready: list[Pass],
) -> Iterator[tuple[Numbers, Tensor]]:
    """The numbers of some hybrids and their scores, until all that vote are done."""
    base, seed = scoring.base, scoring.seed
    if classifier.batched and has_twin(base):
        # A pass runs whole even if few of its hybrids vote, or a flip could change its shape.
        for run in ready or classifier._passes(graph):
            if voting[numbers := run.hybrids.numbers].any():
                could_hold = classifier._partition.could_hold(graph.num_nodes, numbers)
                yield numbers, scores_together(base, run, target, could_hold, seed)
    else:
        for numbers in np.argwhere(voting.any(axis=1)):
            yield numbers, scores_alone(base, alone(classifier, graph, numbers), target, seed)


def alone(classifier: VotingClassifier, graph: Graph, number: Numbers) -> Pass:
    """One hybrid, for the model's own code."""
    hybrid = Hybrids.of(graph, classifier._partition, number)
    return Pass(Logits(classifier.model, list(hybrid.inputs)), hybrid, dense=False)


def _checked(scores: NDArray[np.floating], scoring: Scoring) -> NDArray[np.floating]:
    if np.isnan(scores).any():
        raise InputError(
            f"{type(scoring.base).__name__} gave an edge the score NaN, which cannot be ranked. "
            "Lower its learning rate, or use another base explainer."
        )
    return scores
