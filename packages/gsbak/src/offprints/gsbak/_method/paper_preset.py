"""The paper's search: follow the gradient to the decision boundary, then search semicircles."""

import math
from functools import partial

import numpy as np
from scipy import special
from torch import Tensor

from .._adapters.black_box import Querying
from .._math.bases import dct_basis
from .._math.goal import Array
from .._math.gradient import Weights, default_step, probe_weights
from .._math.semicircle import Semicircle
from .config import Paper
from .line_search import add_noise, bisect, white_noise
from .query_counter import QueryCounter, StopError

_MAX_ANGLES = 40
_MAX_SIGMA = 0.25  # In pixels. Wider probes are mostly clipped.


class PaperSearch:
    """One image's search. Its state is the current image, "point", and its logits, "there"."""

    def __init__(self, counter: QueryCounter, settings: Paper) -> None:
        self._counter, self._state, self._settings = counter, counter.state, settings
        self._basis = dct_basis(counter.source, counter.problem.reduction)
        independent = (
            len(counter.problem.labels or ()) > 1 or counter.problem.scores == "multilabel"
        )
        self._probabilities = special.expit if independent else partial(special.softmax, axis=-1)
        if "point" not in self._state.images:
            self._move(counter.source, counter.source_logits())

    def enter(self, point: Tensor, logits: Array) -> Querying[None]:
        """Go from an adversarial point to the first boundary point."""
        yield from self._bisect_to_source(point, logits)
        self._state.rounds = 0

    def advance(self) -> Querying[None]:
        """One step towards the boundary, or one round on it."""
        settings, rounds = self._settings, self._state.rounds
        if rounds is None:
            yield from self._climb()
            return
        limit = 150 if self._counter.goal.targets else 130
        if rounds >= (limit if settings.rounds is None else settings.rounds):
            raise StopError("rounds")
        count = int(settings.probes * math.sqrt(rounds + 1 if settings.growing else 1))
        gradient = yield from self._estimate_gradient(
            self._counter.affordable(count, keep=20), settings.weights
        )
        arc = Semicircle.towards(self._counter.source, self._state.images["point"], gradient)
        if arc is not None and self._counter.goal.targets:
            yield from self._search_arc_targeted(arc)
        elif arc is not None:
            yield from self._search_arc_untargeted(arc)
        self._state.rounds = rounds + 1

    def _move(self, point: Tensor, logits: Array) -> None:
        self._state.images["point"], self._state.arrays["there"] = point.clamp(0, 1), logits

    def _climb(self) -> Querying[None]:
        """Take one gradient step towards the boundary. Without a gradient, start from noise."""
        counter, settings = self._counter, self._settings
        if settings.start == "climb":
            gradient = yield from self._estimate_gradient(settings.probes, settings.approach)
            if length := float(gradient.norm()):
                step = settings.step or default_step(counter.source)
                point = self._state.images["point"] + gradient * (step / length)
                logits = yield from counter.query_one(point)
                if counter.goal.is_met(logits):
                    yield from self.enter(point, logits)
                elif not np.isnan(logits[0]):
                    self._move(point, logits)
                return
        yield from self.enter(*(yield from add_noise(counter, partial(white_noise, counter))))

    def _estimate_gradient(self, count: int, rule: Weights) -> Querying[Tensor]:
        """The weighted sum of random probes. They are widened while most do not move the gap."""
        counter, state = self._counter, self._state
        point, centre = state.images["point"], state.arrays["there"]
        while True:
            sigma = self._settings.sigma * state.widening
            noise = counter.random().standard_normal((count, self._basis.size), dtype=np.float32)
            probes = yield from counter.query_many(
                count, partial(self._probe, point, sigma * noise)
            )
            unmoved = np.mean(counter.goal.gap(probes) == counter.goal.gap(centre))
            if unmoved <= 0.6 or 4 * sigma > _MAX_SIGMA:
                break
            state.widening *= 4
        weigh = partial(probe_weights, counter.goal, centre, probes)
        weigh = partial(weigh, on_boundary=state.rounds is not None)
        weights = np.nan_to_num(weigh(rule=rule, probabilities=self._probabilities))
        if not weights.any() and state.rounds is not None:
            weights = weigh(rule="decision", probabilities=self._probabilities)
        weights /= np.abs(weights).max() or 1  # Tiny probabilities would vanish in float32.
        return self._basis.images(weights.astype(np.float32) @ noise)

    def _probe(self, point: Tensor, noise: Array, rows: slice) -> Tensor:
        return self._basis.images(noise[rows]).add_(point)

    def _bisect_to_source(self, point: Tensor, logits: Array) -> Querying[None]:
        """Bisect the segment from the source to an adversarial point."""
        segment = partial(self._counter.source.lerp, point.clamp(0, 1))
        tolerance = self._settings.tolerance
        share, logits = yield from bisect(self._counter, segment, (1.0, logits), 0.0, tolerance)
        self._move(segment(share), logits)

    def _search_arc_untargeted(self, arc: Semicircle) -> Querying[None]:
        """Find an angle that fails, and bisect between it and 0."""
        for attempt in range(1, _MAX_ANGLES + 1):
            angle = math.pi / 2 * (1 - 2.0**-attempt)
            if not self._counter.goal.is_met((yield from self._counter.query_one(arc(angle)))):
                here, tolerance = (0.0, self._state.arrays["there"]), self._settings.tolerance
                angle, logits = yield from bisect(self._counter, arc, here, angle, tolerance)
                self._move(arc(angle), logits)
                return

    def _search_arc_targeted(self, arc: Semicircle) -> Querying[None]:
        """Halve the gradient's angle until its point succeeds, and bisect towards the source."""
        for attempt in range(1, _MAX_ANGLES + 1):
            point = arc(arc.angle / 2**attempt)
            logits = yield from self._counter.query_one(point)
            if self._counter.goal.is_met(logits):
                yield from self._bisect_to_source(point, logits)
                return
