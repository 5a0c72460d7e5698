"""The paper's search: climb to the boundary, then slide along it on semicircles."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy import special
from torch import Tensor

from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int

from ._arguments import positive
from ._bases import wave_basis
from ._boundary import add_noise, bisect, white_noise
from ._geometry import Semicircle
from ._goal import Array
from ._ledger import Asking, Ledger, StopError
from ._weights import Weights, probe_weights

_TRIES = 40
_WIDEST = 0.25  # In pixels. Wider probes are mostly clipped.


def first_step(image: Tensor) -> float:
    """The paper's step of 1.36 at 3 × 224 × 224, with the same change in each value."""
    return 1.36 * math.sqrt(image.numel() / (3 * 224 * 224))


@public
@dataclass(frozen=True, kw_only=True)
class Paper:
    """The paper's search with other constants, or an ablation of it. Pass it as `preset`.

    Lengths are in [0, 1] pixels: the authors' constants times ImageNet's standard deviation.

    Attributes:
        probes: $I_0$, the probes of a gradient estimate.
        growing: Whether round $n$ takes $I_0 \\sqrt{n + 1}$ probes.
        sigma: The scale of a probe.
        step: The length of a step towards the first boundary point. By default 1.36 at
            3 × 224 × 224, and in proportion to the root of the number of values.
        tolerance: The distance at which a bisection ends.
        rounds: The most rounds on the boundary. By default 130, or 150 with targets.
        weights: The probes' weights on the boundary.
        approach: Their weights before it.
        start: "noise" starts from random noise instead of climbing, which suits no targets.
    """

    probes: int = 30
    growing: bool = True
    sigma: float = 4.5e-5
    step: float | None = None
    tolerance: float = 2.3e-5
    rounds: int | None = None
    weights: Weights = "paper"
    approach: Literal["paper", "minimum", "margin", "count", "sum"] = "paper"
    start: Literal["climb", "noise"] = "climb"

    def __post_init__(self) -> None:
        check_int("probes", self.probes)
        positive("sigma", self.sigma)
        positive("tolerance", self.tolerance)
        if self.step is not None:
            positive("step", self.step)
        if self.rounds is not None:
            check_int("rounds", self.rounds, least=0)
        for name in ("weights", "approach", "start"):
            check_choice(name, getattr(self, name), Paper.__annotations__[name])


class PaperSearch:
    """Its memory is the current `point`, and the logits `there`."""

    def __init__(self, ledger: Ledger, settings: Paper) -> None:
        self._ledger, self._state, self._settings = ledger, ledger.state, settings
        self._basis = wave_basis(ledger.source, ledger.terms.reduction)
        independent = len(ledger.terms.labels or ()) > 1 or ledger.terms.scores == "multilabel"
        self._probabilities = special.expit if independent else partial(special.softmax, axis=-1)
        if "point" not in self._state.images:
            self._move(ledger.source, ledger.at_source())

    def enter(self, point: Tensor, logits: Array) -> Asking[None]:
        """Go from an adversarial point to the first boundary point."""
        yield from self._pull_in(point, logits)
        self._state.rounds = 0

    def advance(self) -> Asking[None]:
        """One step towards the boundary, or one round on it."""
        settings, rounds = self._settings, self._state.rounds
        if rounds is None:
            yield from self._climb()
            return
        limit = 150 if self._ledger.goal.targets else 130
        if rounds >= (limit if settings.rounds is None else settings.rounds):
            raise StopError("rounds")
        count = int(settings.probes * math.sqrt(rounds + 1 if settings.growing else 1))
        gradient = yield from self._estimate(self._ledger.afford(count, keep=20), settings.weights)
        arc = Semicircle.towards(self._ledger.source, self._state.images["point"], gradient)
        if arc is not None:
            yield from self._shrink(arc) if self._ledger.goal.targets else self._slide(arc)
        self._state.rounds = rounds + 1

    def _move(self, point: Tensor, logits: Array) -> None:
        self._state.images["point"], self._state.arrays["there"] = point.clamp(0, 1), logits

    def _climb(self) -> Asking[None]:
        ledger, settings = self._ledger, self._settings
        if settings.start == "climb":
            gradient = yield from self._estimate(settings.probes, settings.approach)
            if length := float(gradient.norm()):
                step = settings.step or first_step(ledger.source)
                point = self._state.images["point"] + gradient * (step / length)
                logits = yield from ledger.ask_one(point)
                if ledger.goal.met(logits):
                    yield from self.enter(point, logits)
                elif not np.isnan(logits[0]):
                    self._move(point, logits)
                return
        yield from self.enter(*(yield from add_noise(ledger, partial(white_noise, ledger))))

    def _estimate(self, count: int, rule: Weights) -> Asking[Tensor]:
        """The sum of the weighted probes. They widen for as long as most show no change."""
        ledger, state = self._ledger, self._state
        point, centre = state.images["point"], state.arrays["there"]
        while True:
            sigma = self._settings.sigma * state.widening
            noise = ledger.random().standard_normal((count, self._basis.size), dtype=np.float32)
            probes = yield from ledger.ask_many(count, partial(self._probe, point, sigma * noise))
            unmoved = np.mean(ledger.goal.gap(probes) == ledger.goal.gap(centre))
            if unmoved <= 0.6 or 4 * sigma > _WIDEST:
                break
            state.widening *= 4
        weigh = partial(probe_weights, ledger.goal, centre, probes)
        weigh = partial(weigh, on_boundary=state.rounds is not None)
        weights = np.nan_to_num(weigh(rule=rule, probabilities=self._probabilities))
        if not weights.any() and state.rounds is not None:
            weights = weigh(rule="decision", probabilities=self._probabilities)
        weights /= np.abs(weights).max() or 1  # Tiny probabilities would vanish in float32.
        return self._basis.images(weights.astype(np.float32) @ noise)

    def _probe(self, point: Tensor, noise: Array, rows: slice) -> Tensor:
        return self._basis.images(noise[rows]).add_(point)

    def _pull_in(self, point: Tensor, logits: Array) -> Asking[None]:
        """Bisect the segment from the source to an adversarial point."""
        segment = partial(self._ledger.source.lerp, point.clamp(0, 1))
        tolerance = self._settings.tolerance
        share, logits = yield from bisect(self._ledger, segment, (1.0, logits), 0.0, tolerance)
        self._move(segment(share), logits)

    def _slide(self, arc: Semicircle) -> Asking[None]:
        """Without targets: find an angle that fails, and bisect between it and 0."""
        for attempt in range(1, _TRIES + 1):
            angle = math.pi / 2 * (1 - 2.0**-attempt)
            if not self._ledger.goal.met((yield from self._ledger.ask_one(arc(angle)))):
                here, tolerance = (0.0, self._state.arrays["there"]), self._settings.tolerance
                angle, logits = yield from bisect(self._ledger, arc, here, angle, tolerance)
                self._move(arc(angle), logits)
                return

    def _shrink(self, arc: Semicircle) -> Asking[None]:
        """With targets: halve the gradient's angle until it succeeds, and pull that point in."""
        for attempt in range(1, _TRIES + 1):
            point = arc(arc.angle / 2**attempt)
            logits = yield from self._ledger.ask_one(point)
            if self._ledger.goal.met(logits):
                yield from self._pull_in(point, logits)
                return
