"""The attack's goal, as a gap between scores that is positive exactly when the goal is met."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
Scores = Literal["logits", "probabilities", "multilabel"]


def as_logits(scores: Array, kind: Scores) -> Array:
    """Undo a softmax, up to a constant in each row, or a sigmoid. The order is kept."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if kind == "probabilities":
            return np.log(scores)
        if kind == "multilabel":
            return np.log(scores) - np.log1p(-scores)
    return scores


@dataclass(frozen=True)
class Goal:
    """Push all `labels` out of the top `k`, or make the top `k` equal to `targets`."""

    k: int
    labels: tuple[int, ...]
    targets: tuple[int, ...] | None

    @property
    def named(self) -> list[int]:
        """The classes that must rise if there are targets, and else those that must fall."""
        return list(self.targets or self.labels)

    def with_margin(self, logits: Array, margin: float) -> Array:
        """Shift the named classes' logits, so that the goal must be passed by `margin`."""
        harder = logits.copy()
        harder[..., self.named] += -margin if self.targets else margin
        return harder

    def gap(self, scores: Array) -> Array:
        r"""How far scores of shape `(..., classes)` are past the boundary. A tie gives 0.

        With targets $T$ it is $\min_{c \in T} P_c - \max_{c \notin T} P_c$. Without, it is the
        paper's $F$: the $K$-th largest score outside the labels, less the largest label's.
        """
        named, others = scores[..., self.named], np.delete(scores, self.named, axis=-1)
        if self.targets:
            return named.min(-1) - others.max(-1)
        return np.partition(others, -self.k, axis=-1)[..., -self.k] - named.max(-1)

    def deciding(self, scores: Array) -> list[int]:
        """The named class and the rival between which `gap` is measured, for one row of scores."""
        named = sorted(self.named, key=lambda number: scores[number])
        rivals = self.top_rivals(scores, 0)
        return [named[0], rivals[0]] if self.targets else [named[-1], rivals[-1]]

    def is_met(self, scores: Array) -> bool:
        """Whether one row of scores meets the goal. NaN does not."""
        return bool(self.gap(scores) > 0)

    def top_rivals(self, scores: Array, spare: int) -> list[int]:
        """The highest classes that the goal does not name: `k`, and `spare` more."""
        order = np.argsort(-scores, kind="stable")
        return order[~np.isin(order, self.named)][: self.k + spare].tolist()
