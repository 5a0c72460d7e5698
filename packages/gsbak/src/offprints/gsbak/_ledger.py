"""The one way to the model: it clips and counts each query, and keeps the best one.

A search is a generator that yields images and is sent their scores, so that several searches can
share the model's batches.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError

from ._arguments import check_classes, check_scores
from ._goal import Array, Goal, Scores, as_logits

T = TypeVar("T")
Asking = Generator[Tensor, Array, T]

_PROBE_VALUES = 2**22  # Probes are made in batches of at most this many values.


class StopError(Exception):
    """Ends a search. Its argument is the result's status."""


@dataclass(frozen=True)
class Terms:
    """The arguments that define a problem, as `attack` describes them."""

    k: int
    targets: tuple[int, ...] | None
    labels: tuple[int, ...] | None
    scores: Scores
    reduction: int
    seed: int
    margin: float
    eight_bit: bool


@dataclass
class State:
    """All that a search needs in order to go on.

    Attributes:
        history: The queries and the norm at each improvement.
        invalid: Queries whose scores held NaN.
        lowest: Stands for a logit of minus infinity, and lies below all finite ones so far.
        highest: The same for plus infinity.
        rounds: Those done since the boundary was crossed, or None before that.
        widening: The factor on the probes' length.
        rounded_at: The count after the last search for an 8-bit image.
        arrays: The logits of the `source`, the `best` query's, and what the preset remembers.
        images: The `best` query, the `nearest` before rounding, and the paper's current `point`.
    """

    queries: int = 0
    history: list[tuple[int, float]] = field(default_factory=list)
    invalid: int = 0
    lowest: float = -8.0
    highest: float = 8.0
    rounds: int | None = None
    widening: float = 1.0
    rounded_at: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)
    images: dict[str, Tensor] = field(default_factory=dict)


def to_grid(images: Tensor) -> Tensor:
    """What comes back from an 8-bit file."""
    return (images * 255).round() / 255


class Ledger:
    """One image's account with the model."""

    goal: Goal

    def __init__(self, image: Tensor, terms: Terms, state: State, budget: int) -> None:
        self.image, self.terms, self.state, self.limit = image, terms, state, budget
        self.source = image.to(torch.promote_types(image.dtype, torch.float32))
        nearest = state.images.get("nearest")
        self._nearest = math.inf if nearest is None else float(self._norms(nearest[None])[0])
        if "source" in state.arrays:
            self._aim(state.arrays["source"])

    def random(self) -> np.random.Generator:
        """A stream that depends on the count alone, so that a resumed search draws the same."""
        return np.random.default_rng([self.terms.seed, self.state.queries])

    def afford(self, wanted: int, *, keep: int) -> int:
        """As many of the wanted queries as leave `keep` of the budget, and at least one."""
        return max(1, min(wanted, self.limit - self.state.queries - keep))

    def begin(self) -> Asking[None]:
        """Ask about the image itself, which fixes the goal."""
        scores = yield self.image[None]
        check_classes(self.terms, scores.shape[1])
        logits = self._logits(scores)
        self.state.queries += 1
        if self.state.invalid:
            raise StopError("nan")
        self._aim(logits[0])
        self.state.arrays["source"] = logits[0]
        if not self.goal.targets and len(self.goal.labels) + self.terms.k > len(logits[0]):
            raise StopError("flat")
        if self.goal.met(logits[0]):
            self.state.history.append((1, 0.0))
            self.state.images["best"], self.state.arrays["best"] = self.image.clone(), logits[0]

    def at_source(self) -> Array:
        """What `ask` would say of the image itself."""
        return self.goal.handicap(self.state.arrays["source"], self.terms.margin)

    def ask(self, points: Tensor) -> Asking[Array]:
        """The logits at the clipped points, made harder by the margin. A bad row is all NaN."""
        sent = points[: max(0, self.limit - self.state.queries)].clamp(0, 1).to(self.image.dtype)
        if not len(sent):
            raise StopError("budget")
        scores = yield sent
        if scores.shape[1] != (classes := len(self.state.arrays["source"])):
            raise InputError(f"The model gave {classes} scores, then {scores.shape[1]}.")
        logits = self._logits(scores)
        harder = self.goal.handicap(logits, self.terms.margin)
        self._record(sent, logits, np.flatnonzero(self.goal.gap(harder) > 0))
        self.state.queries += len(sent)
        if len(sent) < len(points):
            raise StopError("budget")
        return harder

    def ask_one(self, point: Tensor) -> Asking[Array]:
        return (yield from self.ask(point[None]))[0]

    def ask_many(self, count: int, make: Callable[[slice], Tensor]) -> Asking[Array]:
        """Ask about `count` points, which `make` builds a few at a time."""
        step, answers = max(1, _PROBE_VALUES // self.source.numel()), []
        for start in range(0, count, step):
            answers.append((yield from self.ask(make(slice(start, start + step)))))
        return np.concatenate(answers)

    def _aim(self, logits: Array) -> None:
        # Of classes that tie, as rounded scores do, any may be the model's true top one.
        labels = self.terms.labels or tuple(np.flatnonzero(logits == logits.max()).tolist())
        self.goal = Goal(self.terms.k, labels, self.terms.targets)

    def _logits(self, scores: Array) -> Array:
        check_scores(scores, self.terms.scores)
        state, logits = self.state, as_logits(scores, self.terms.scores)
        invalid = (np.isnan(scores) | (scores == np.inf)).any(1) | (scores == -np.inf).all(1)
        state.invalid += int(invalid.sum())
        if (finite := logits[np.isfinite(logits)]).size:
            state.lowest = min(state.lowest, float(np.floor(finite.min())) - 1)
            state.highest = max(state.highest, float(np.ceil(finite.max())) + 1)
        return np.where(invalid[:, None], np.nan, logits.clip(state.lowest, state.highest))

    def _norms(self, points: Tensor) -> Array:
        return (points - self.source).flatten(1).norm(dim=1).cpu().double().numpy()

    def _record(self, sent: Tensor, logits: Array, successes: np.ndarray) -> None:
        if not len(successes):
            return
        state, norms = self.state, self._norms(sent)
        for row in successes.tolist():
            norm, point = float(norms[row]), sent[row]
            if self.terms.eight_bit and norm < self._nearest:
                self._nearest, state.images["nearest"] = norm, point.clone()
            if state.history and norm >= state.history[-1][1]:
                continue
            if not self.terms.eight_bit or torch.equal(point, to_grid(point)):
                state.history.append((state.queries + row + 1, norm))
                state.images["best"], state.arrays["best"] = point.clone(), logits[row]
