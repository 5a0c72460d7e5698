"""The audit of what every certificate rests on: a flip changes one hybrid's answers only."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .._adapters.graph import Graph
from .._adapters.model import frozen_eval
from .._math.partition import BoolArray
from .ensemble import Ensemble, predict
from .poll import Poll, Scoring, single_hybrid_pass, take_poll


@public
@dataclass(frozen=True)
class Audit:
    """Whether hybrids were found to be isolated. It is true as a condition if they were.

    Attributes:
        leak: What leaked and how to stop it, or None.
        flips: How many pairs were flipped in the search for a leak.
    """

    leak: str | None
    flips: int

    def __bool__(self) -> bool:
        return self.leak is None


class AuditLog:
    """Remembers what has passed the audit, so that it runs only where it could find more."""

    def __init__(self) -> None:
        self._subject: object = None
        self._most_nodes = self._most_together = 0

    def require_isolation(
        self,
        classifier: Ensemble,
        graph: Graph,
        scoring: Scoring | None = None,
        poll: Poll | None = None,
        *,
        always: bool = False,
    ) -> None:
        """Refuse hybrids that are not isolated, unless an earlier audit covers this case."""
        # Training counts as a change of the model: weights of zero would have hidden a leak.
        updates = [
            weight._version for weight in classifier.parameters() if not weight.is_inference()
        ]
        parts = classifier.model, classifier.batched, classifier._partition
        subject = *parts, updates, scoring and scoring.base
        if always or subject != self._subject:
            self._subject, self._most_nodes, self._most_together = subject, 0, 0
        # A large graph's hybrids run alone, where a leak through the batch cannot show.
        nodes, together = graph.num_nodes, classifier._hybrids_per_pass(graph.num_nodes)
        if nodes <= self._most_nodes and together <= self._most_together:
            return
        poll = poll or take_poll(classifier, graph, scoring)
        if not (result := audit(classifier, graph, scoring, poll)):
            self._subject = None
            raise InputError(f"No certificate, as hybrids are not isolated. {result.leak}")
        if scoring is None or poll.votes.any():  # Otherwise the base explainer was not tested.
            self._most_nodes = max(nodes, self._most_nodes)
            self._most_together = max(together, self._most_together)


def audit(classifier: Ensemble, graph: Graph, scoring: Scoring | None, poll: Poll) -> Audit:
    """Flip all pairs of every second group and watch the other hybrids, and then the reverse.

    So many flips at once show even a leak that a large batch dilutes, such as its statistics.
    """
    group, flips = classifier._partition.group(graph.num_nodes), 0
    occupied = np.unique(group)
    for touched in filter(len, (occupied[::2], occupied[1::2])):
        pairs = np.flatnonzero(np.isin(group, touched))
        after = take_poll(classifier, graph.flipped(pairs), scoring, poll.target)
        untouched = ~np.isin(np.arange(classifier.groups), touched)
        flips += len(pairs)
        if leak := _find_leak(poll, after, untouched, batched=classifier.batched):
            return Audit(leak, flips)
    return Audit(_find_batch_dependence(classifier, graph, poll), flips)


def _find_leak(before: Poll, after: Poll, untouched: BoolArray, *, batched: bool) -> str | None:
    """Describe any change in the hybrids that no flip touched, or return None."""
    # The tolerance is at most float32's: that of half precision would hide any leak.
    rounding = 100 * min(torch.finfo(before.logits.dtype).eps, torch.finfo(torch.float32).eps)
    logits = _changed_rows(_to_numpy(before.logits), _to_numpy(after.logits), rounding)
    if count := (untouched & (logits | (before.predictions != after.predictions))).sum():
        mixing = "statistics of the batch (`batched=False` stops that), " if batched else ""
        return (
            f"The model's output changed for {count} hybrids that no flip touched. Look for "
            f"{mixing}dropout that ignores eval mode, or state that it keeps between calls."
        )
    scores = _changed_rows(before.scores, after.scores, rounding)
    if count := (untouched & (scores | (before.votes != after.votes).any(axis=1))).sum():
        return (
            f"The base explainer's scores or votes changed for {count} hybrids that no flip "
            "touched. Look for state or a random generator that it keeps between calls. If it is "
            "rounding, use `batched=False`, and on a GPU `torch.use_deterministic_algorithms`."
        )
    return None


def _find_batch_dependence(classifier: Ensemble, graph: Graph, poll: Poll) -> str | None:
    """Describe any difference between a hybrid's logits alone and in a batch, or return None."""
    last = np.array([classifier.groups - 1])
    with frozen_eval(classifier.model):
        logits = predict([single_hybrid_pass(classifier, graph, last)])
    # Other kernels round differently, and a small logit may be the difference of large terms.
    tolerance = min(10 * torch.finfo(logits.dtype).eps ** 0.5, 0.1)
    if np.allclose(_to_numpy(logits), _to_numpy(poll.logits[-1:]), rtol=tolerance, atol=tolerance):
        return None
    return (
        "The model's output for a hybrid is not the same alone as in a batch. Pass `batch` to its "
        "norms and its pooling, or use `batched=False`."
    )


def _changed_rows(
    before: NDArray[np.floating], after: NDArray[np.floating], rounding: float
) -> BoolArray:
    """The rows that differ by more than rounding, measured against their largest finite entry."""
    moved = np.zeros(len(before), dtype=bool)
    for row in np.flatnonzero((before != after).any(axis=1)):
        scale = np.abs(before[row]).max(initial=0, where=np.isfinite(before[row]))
        moved[row] = not np.allclose(before[row], after[row], rtol=0, atol=rounding * scale)
    return moved


def _to_numpy(logits: torch.Tensor) -> NDArray[np.floating]:
    return logits.cpu().double().numpy()
