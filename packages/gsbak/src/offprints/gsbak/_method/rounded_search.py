"""The fast preset for probabilities that are rounded to a few decimals.

Rounding makes the scores a staircase. So probes are long enough to climb a step or two, a class's
slopes count only as far as they exceed its rounding noise, and lines are searched by halving. Where
the scores say little more than the label does, the paper's search takes over: it needs no slopes.
"""

import math

import numpy as np
from numpy.linalg import norm

from .._adapters.black_box import Querying
from .._math.goal import Array
from .._math.gradient import default_step
from .._math.rounding import logit_noise, probabilities, rounding_step
from .._math.subspace import Subspace
from .config import Paper
from .fast_preset import FastSearch
from .line_search import bisect
from .paper_preset import PaperSearch
from .query_counter import QueryCounter

_SIGNAL_TO_NOISE = 4  # What probes should do to the gap, in units of its rounding noise.
_LARGEST_CHANGE = 0.7  # In logits. More would soon have a probability rounded to 0.
_LONGEST_PROBE = 8.5  # In default steps. That is 0.03 a pixel, as a root mean square.
_FEWEST_STEPS = 5  # With a smaller lead, the staircase's corners matter more than its slope.
_USUAL_STEP, _FINEST_STEP = 0.01, 1e-5


class RoundedSearch(FastSearch):
    """One image's search. Here `state.widening` is the probes' length, in default steps."""

    def __init__(self, counter: QueryCounter) -> None:
        super().__init__(counter)
        self._kind = counter.problem.scores

    def advance(self) -> Querying[None]:
        """One round, of this search or of the paper's."""
        state = self._state
        if "point" not in state.images and not self._is_too_coarse():
            yield from super().advance()
            return
        is_handed_over = "point" not in state.images
        paper = PaperSearch(self._counter, Paper())
        if is_handed_over:
            state.widening = 1.0
            if state.rounds is not None:
                yield from paper.enter(self._image(self._arrays["change"]), self._arrays["there"])
        yield from paper.advance()

    def _rounding_step(self) -> float:
        there = self._goal.with_margin(self._arrays["there"], -self._counter.problem.margin)
        seen = np.concatenate([self._arrays["source"], there.round(12)])
        step = rounding_step(seen, self._kind) or _FINEST_STEP
        # A model that is sure shows only 0 and 1 until the boundary is near.
        return _USUAL_STEP if step == 1 and self._state.rounds is None else step

    def _is_too_coarse(self) -> bool:
        step, scores = self._rounding_step(), probabilities(self._arrays["source"], self._kind)
        return step >= 0.1 or -float(self._goal.gap(scores)) < (_FEWEST_STEPS - 0.5) * step

    def _measure_slopes(self, subspace: Subspace, here: Array) -> Querying[Array]:
        """Each logit's slope in each direction, shrunk by the share of it that is noise."""
        state, goal, step = self._state, self._goal, self._rounding_step()
        limit = -math.log(step / 4)  # Stands for the logit of a probability of 0 or 1.
        centre = self._arrays["there"].clip(-limit, limit)
        noise = logit_noise(centre, self._kind, step)
        deciding_noise = noise[goal.deciding(centre)]
        wanted = min(_SIGNAL_TO_NOISE * float(norm(deciding_noise)), _LARGEST_CHANGE)
        signs = self._counter.random().choice([-1.0, 1.0], len(here))
        new = len(subspace.chosen) or len(here)  # The known directions come after the new ones.

        def probe(steps: Array, rows: slice | np.ndarray) -> Querying[Array]:
            points = (here + np.diag(steps))[rows]
            logits = yield from self._counter.query_many(
                len(points), lambda part: self._image(subspace.change(points[part]))
            )
            return np.nan_to_num(logits.clip(-limit, limit) - centre)

        while True:
            length = min(state.widening, _LONGEST_PROBE)
            steps = length * default_step(self._counter.source) * signs
            changes = yield from probe(steps, slice(None))
            moved = goal.gap(centre + changes) - goal.gap(centre)
            seen = float(moved[:new].std())
            state.widening = length * float(np.clip(wanted / (seen or 1e-9), 0.5, 4))
            if seen or length == _LONGEST_PROBE:
                break
        if len(steep := new + np.flatnonzero(abs(moved[new:]) > _LARGEST_CHANGE)):
            steps[steep] *= _LARGEST_CHANGE / 2 / abs(moved[steep])
            changes[steep] = yield from probe(steps, steep)

        # The signs are random, so what all probes share is the centre's rounding, or curvature.
        changes[:new] -= changes[:new].mean(0)
        changes[:new] *= (1 - noise**2 / changes[:new].var(0).clip(1e-30)).clip(0.1)
        changes[new:] *= (1 - 2 * noise**2 / (changes[new:] ** 2).clip(1e-30)).clip(0)
        if state.rounds is not None:
            changes[:, noise > 3 * deciding_noise.max()] = 0
        return changes / steps[:, None]

    def _climb(self, planned: Array, class_weights: Array) -> Querying[None]:
        """Go towards `planned`. One query is too coarse to tell whether a step helped."""
        source, start = self._counter.source, self._arrays["change"]
        reach = min(norm(start) / 2 + default_step(source), math.sqrt(source.numel()) / 8)
        change = start + min(1.3, reach / (norm(planned - start) or 1)) * (planned - start)
        logits = yield from self._counter.query_one(self._image(change))
        if self._goal.is_met(logits):
            yield from self._enter(change, logits)
        elif not np.isnan(logits[0]):
            self._arrays |= {"change": change, "there": logits}

    def _enter(self, change: Array, logits: Array) -> Querying[None]:
        yield from self._bisect_ray(change, logits, outside=0, tolerance=0.01)
        self._state.rounds = 0

    def _descend(self, planned: Array, class_weights: Array) -> Querying[None]:
        """Turn towards `planned` at the same norm, and if the goal is still met, shrink."""
        start = self._arrays["change"]
        for share in (1, 0.4, 0.15):
            change = start + share * (planned - start)
            kept = float(norm(change) / norm(start))
            logits = yield from self._counter.query_one(self._image(change / kept))
            if self._goal.is_met(logits):
                outside = float(np.clip(2 * kept - 1, 0, 0.99))
                tolerance = max((1 - kept) / 8, 1e-4)
                yield from self._bisect_ray(
                    change / kept, logits, outside=outside, tolerance=tolerance
                )
                return

    def _bisect_ray(
        self, change: Array, logits: Array, *, outside: float, tolerance: float
    ) -> Querying[None]:
        """Move to the least multiple of an adversarial change, from `outside` up, that still is."""
        scale, logits = yield from bisect(
            self._counter,
            lambda scale: self._image(scale * change),
            (1.0, logits),
            outside,
            tolerance * float(norm(change)),
        )
        self._arrays |= {"change": scale * change, "there": logits}
