"""Every query passes through here: it is clipped and counted, and the best one is kept.

A search is a generator that yields images and is sent their scores, so that several searches can
share the model's batches.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import at_least_float32

from .._adapters.black_box import Querying
from .._math.bases import round_to_8_bits
from .._math.goal import Array, Goal, as_logits
from .config import Problem
from .result import SearchState
from .validate import check_classes, check_scores

_PROBE_VALUES = 2**22  # Probes are made in batches of at most this many values.


class StopError(Exception):
    """Ends a search. Its argument is the result's status."""


class QueryCounter:
    """Counts one image's queries against its budget, and records the successful ones in `state`.

    Attributes:
        goal: Known once the unchanged image has been scored.
        limit: The number of queries at which the search is stopped.
        source: The unchanged image, in at least float32.
    """

    goal: Goal

    def __init__(self, image: Tensor, problem: Problem, state: SearchState, budget: int) -> None:
        self.image, self.problem, self.state, self.limit = image, problem, state, budget
        self.source = at_least_float32(image)
        nearest = state.images.get("nearest")
        self._nearest = math.inf if nearest is None else float(self._norms(nearest[None])[0])
        if "source" in state.arrays:
            self._set_goal(state.arrays["source"])

    def random(self) -> np.random.Generator:
        """A generator seeded by the query count, so that a resumed search draws the same."""
        return np.random.default_rng([self.problem.seed, self.state.queries])

    def affordable(self, wanted: int, *, keep: int) -> int:
        """As many of the wanted queries as leave `keep` of the budget, and at least one."""
        return max(1, min(wanted, self.limit - self.state.queries - keep))

    def begin(self) -> Querying[None]:
        """Query the unchanged image. Its top class is the label, unless labels were given."""
        scores = yield self.image[None]
        check_classes(self.problem, scores.shape[1])
        logits = self._logits(scores)
        self.state.queries += 1
        if self.state.invalid:
            raise StopError("nan")
        self._set_goal(logits[0])
        self.state.arrays["source"] = logits[0]
        if not self.goal.targets and len(self.goal.labels) + self.problem.k > len(logits[0]):
            raise StopError("flat")
        if self.goal.is_met(logits[0]):
            self.state.history.append((1, 0.0))
            self.state.images["best"], self.state.arrays["best"] = self.image.clone(), logits[0]

    def source_logits(self) -> Array:
        """The unchanged image's logits, shifted by the margin as those of `query` are."""
        return self.goal.with_margin(self.state.arrays["source"], self.problem.margin)

    def query(self, points: Tensor) -> Querying[Array]:
        """The logits at the clipped points, shifted by the margin. An invalid row is all NaN."""
        sent = points[: max(0, self.limit - self.state.queries)].clamp(0, 1).to(self.image.dtype)
        if not len(sent):
            raise StopError("budget")
        scores = yield sent
        if scores.shape[1] != (classes := len(self.state.arrays["source"])):
            raise InputError(f"The model gave {classes} scores, then {scores.shape[1]}.")
        logits = self._logits(scores)
        shifted = self.goal.with_margin(logits, self.problem.margin)
        self._record(sent, logits, np.flatnonzero(self.goal.gap(shifted) > 0))
        self.state.queries += len(sent)
        if len(sent) < len(points):
            raise StopError("budget")
        return shifted

    def query_one(self, point: Tensor) -> Querying[Array]:
        return (yield from self.query(point[None]))[0]

    def query_many(self, count: int, make_points: Callable[[slice], Tensor]) -> Querying[Array]:
        """Query `count` points, which `make_points` builds a slice at a time to save memory."""
        step, answers = max(1, _PROBE_VALUES // self.source.numel()), []
        for start in range(0, count, step):
            answers.append((yield from self.query(make_points(slice(start, start + step)))))
        return np.concatenate(answers)

    def _set_goal(self, logits: Array) -> None:
        # Of classes that tie, as rounded scores do, any may be the model's true top one.
        labels = self.problem.labels or tuple(np.flatnonzero(logits == logits.max()).tolist())
        self.goal = Goal(self.problem.k, labels, self.problem.targets)

    def _logits(self, scores: Array) -> Array:
        """Scores as finite logits. Rows that cannot be used are counted, and become NaN."""
        check_scores(scores, self.problem.scores)
        state, logits = self.state, as_logits(scores, self.problem.scores)
        invalid = (np.isnan(scores) | (scores == np.inf)).any(1) | (scores == -np.inf).all(1)
        state.invalid += int(invalid.sum())
        if (finite := logits[np.isfinite(logits)]).size:
            state.lowest = min(state.lowest, float(np.floor(finite.min())) - 1)
            state.highest = max(state.highest, float(np.ceil(finite.max())) + 1)
        return np.where(invalid[:, None], np.nan, logits.clip(state.lowest, state.highest))

    def _norms(self, points: Tensor) -> Array:
        return (points - self.source).flatten(1).norm(dim=1).cpu().double().numpy()

    def _record(self, sent: Tensor, logits: Array, successes: np.ndarray) -> None:
        """Keep each successful query that is nearer to the source than all before it."""
        if not len(successes):
            return
        state, norms = self.state, self._norms(sent)
        for row in successes.tolist():
            norm, point = float(norms[row]), sent[row]
            if self.problem.eight_bit and norm < self._nearest:
                self._nearest, state.images["nearest"] = norm, point.clone()
            if state.history and norm >= state.history[-1][1]:
                continue
            if not self.problem.eight_bit or torch.equal(point, round_to_8_bits(point)):
                state.history.append((state.queries + row + 1, norm))
                state.images["best"], state.arrays["best"] = point.clone(), logits[row]
