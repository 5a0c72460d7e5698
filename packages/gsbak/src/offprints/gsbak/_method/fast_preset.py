"""Our search: linearise the model in a few directions, and step to the nearest success.

The change to the image is kept as coefficients of the patch DCT basis. A round probes some basis
vectors, picked where the model has been most sensitive, and the gradients known from earlier
rounds. Those are measured anew, so an outdated gradient costs a query and cannot mislead.
As in the paper, the rounds before the decision boundary is crossed are called the climb.
"""

import math

import numpy as np
import torch
from numpy.linalg import norm
from torch import Tensor

from .._adapters.black_box import Querying
from .._math.bases import patch_dct_basis
from .._math.goal import Array, Goal
from .._math.gradient import default_step
from .._math.linear_model import nearest_point, nearest_rivals
from .._math.subspace import Subspace, expected_energy
from .line_search import add_noise, secant
from .query_counter import QueryCounter

_PATCHES_PER_SIDE = 7
_PROBE_SHARE = 0.06  # A round's new probes, as a share of the queries so far.
_MIN_PROBES, _MAX_PROBES = 24, 256
_PROBE_LENGTH = 0.02  # As a share of the current change's norm.
_LONG_CLIMB = 150  # After this many queries without success, probes cover the whole image.
_OVERSHOOT = 0.07  # A climb aims past the boundary, by this share of the source's gap.
_NORM_WEIGHT = 0.3  # The weight of a small norm during the climb, from 0 to 1.
_TRUST_RATIO = 0.3  # A step must gain this share of what the linear model predicted.


def _look_rounded(changes: Array) -> bool:
    """Whether probes changed the gap by so few distinct values that the scores seem rounded.

    Many zeros alone are no sign of that: the model may ignore some patches.
    """
    changes = changes[~np.isnan(changes)]
    moved = changes[changes != 0]
    if len(changes) < 12:
        return not len(moved)
    return len(np.unique(moved)) <= max(2, len(moved) / 2)


class FastSearch:
    """One image's search. Its state is in `state.arrays`, under these keys.

    - "change": the current change to the image, and "there": the logits with it.
    - "blend": the class weights of the last `NearestPoint`.
    - For each basis vector, "visits": how often it was probed, "energy": its squared slope, and
      "slopes": those of the likeliest classes along it.
    """

    def __init__(self, counter: QueryCounter) -> None:
        self._counter, self._state, self._arrays = counter, counter.state, counter.state.arrays
        self._basis, self._groups = patch_dct_basis(
            counter.source, counter.problem.reduction, _PATCHES_PER_SIDE
        )
        self._goal, self._source_logits = counter.goal, counter.source_logits()
        self._tracked = self._goal.named + self._goal.top_rivals(self._source_logits, 16)
        if "change" not in self._arrays:
            size = self._basis.size
            self._arrays |= {name: np.zeros(size) for name in ("change", "visits", "energy")}
            self._arrays |= {
                "there": self._source_logits,
                "blend": np.zeros_like(self._source_logits),
            }
            self._arrays["slopes"] = np.zeros((len(self._tracked), size))

    def advance(self) -> Querying[None]:
        """One round: measure slopes, solve the linear model, and step towards its solution."""
        state, arrays, goal = self._state, self._arrays, self._goal
        expected = expected_energy(self._groups, arrays["energy"], arrays["visits"] > 0)
        subspace = self._choose_subspace(expected)
        here, logits, norm_weight = subspace.coordinates(arrays["change"]), arrays["there"], 1.0
        slopes = yield from self._measure_slopes(subspace, here)
        if state.rounds is None:
            logits = goal.with_margin(logits, -_OVERSHOOT * float(goal.gap(self._source_logits)))
            norm_weight = _NORM_WEIGHT
        best = nearest_point(goal, logits, slopes, norm_weight * here)
        self._store_slopes(
            subspace.chosen, slopes[: len(subspace.chosen)], best.class_weights, expected
        )
        planned = subspace.change(best.point + (1 - norm_weight) * here)
        if state.rounds is not None:
            if best.point.any():
                yield from self._descend(planned, best.class_weights)
            state.rounds += 1
        elif best.point.any():
            yield from self._climb(planned, best.class_weights)
        else:
            yield from self._start_from_noise()

    def _image(self, change: Array) -> Tensor:
        return self._basis.images(change).add_(self._counter.source)

    def _choose_subspace(self, expected: Array) -> Subspace:
        """The known directions, and sensitive basis vectors that have seldom been probed."""
        state, random = self._state, self._counter.random()
        wanted = min(
            max(_MIN_PROBES, int(_PROBE_SHARE * state.queries)), _MAX_PROBES, len(expected)
        )
        count, known = self._counter.affordable(wanted, keep=8), self._known_directions()
        if state.rounds is None and state.queries > _LONG_CLIMB:
            # Long steps in a few patches soon saturate, so spread each probe over the image.
            spread = random.standard_normal((min(count, 64), len(expected))) * np.sqrt(expected)
            return Subspace.spanning(np.arange(0), np.vstack([known, spread]))
        jitter = 0.3 * random.standard_normal(len(expected))
        priority = np.log(expected) - 2 * self._arrays["visits"] + jitter
        return Subspace.spanning(np.argpartition(-priority, count - 1)[:count], known)

    def _known_directions(self) -> Array:
        """The current change, and the stored gradients of the gaps between the deciding classes."""
        slopes, matters = self._arrays["slopes"], self._arrays["blend"][self._tracked] != 0
        if not self._goal.targets:  # A better rival may have turned up since the first rounds.
            labels = len(self._goal.labels)
            goal = Goal(self._goal.k, tuple(range(labels)), None)
            rivals = np.arange(labels, len(slopes))
            nearest = nearest_rivals(goal, self._source_logits[self._tracked], slopes.T, rivals)
            matters[nearest] = True
        return np.vstack([self._arrays["change"], slopes[matters][1:] - slopes[matters][:1]])

    def _measure_slopes(self, subspace: Subspace, here: Array) -> Querying[Array]:
        """Each logit's slope in each direction. Probes widen while the scores look rounded."""
        counter, state, centre = self._counter, self._state, self._arrays["there"]
        rounding_error = torch.finfo(counter.image.dtype).eps * math.sqrt(counter.image.numel())
        length = max(
            _PROBE_LENGTH * (float(norm(here)) or default_step(counter.source)), 2 * rounding_error
        )
        # Probe towards the source, where pixels are not clipped to [0, 1].
        signs = np.where(here, -np.sign(here), counter.random().choice([-1.0, 1.0], len(here)))
        while True:
            steps = length * state.widening * signs
            points = here + np.diag(steps)
            probes = yield from counter.query_many(
                len(here), lambda rows, points=points: self._image(subspace.change(points[rows]))
            )
            changes = self._goal.gap(probes) - self._goal.gap(centre)
            if not _look_rounded(changes) or state.widening >= 64:
                return np.nan_to_num(probes - centre) / steps[:, None]
            state.widening *= 4

    def _store_slopes(
        self, chosen: np.ndarray, slopes: Array, class_weights: Array, expected: Array
    ) -> None:
        arrays, tracked = self._arrays, slopes[:, self._tracked]
        arrays["blend"], arrays["slopes"][:, chosen] = class_weights, tracked.T
        arrays["visits"][chosen] += 1
        # The variance of many classes' slopes is less noisy than the goal's slope alone.
        energies = (slopes @ class_weights) ** 2, tracked.var(1)
        shares = [energy / (energy.sum() or 1) for energy in energies]
        arrays["energy"][chosen] = (shares[0] + shares[1]) / 2 * expected[chosen].sum()

    def _climb(self, planned: Array, class_weights: Array) -> Querying[None]:
        """Before the boundary: go towards `planned`, as far as the linear model holds."""
        counter, start = self._counter, self._arrays["change"]
        before = self._arrays["there"] @ class_weights
        reach = min(norm(start) + default_step(counter.source), math.sqrt(counter.source.numel()))
        share = min(1.3, reach / (norm(planned - start) or 1))
        for _ in range(4):
            change = start + share * (planned - start)
            logits = yield from counter.query_one(self._image(change))
            if self._goal.is_met(logits):
                yield from self._enter(change, logits)
                return
            if logits @ class_weights - before >= _TRUST_RATIO * share * -before:
                break
            share /= 2
        if not np.isnan(logits[0]):
            self._arrays |= {"change": change, "there": logits}

    def _start_from_noise(self) -> Querying[None]:
        def draw() -> Tensor:
            return self._basis.images(self._counter.random().standard_normal(self._basis.size))

        point, logits = yield from add_noise(self._counter, draw)
        self._state.widening = 1.0
        yield from self._enter(self._basis.coefficients(point - self._counter.source), logits)

    def _enter(self, change: Array, logits: Array) -> Querying[None]:
        """Go from the first adversarial change to the boundary, which ends the climb."""
        slope = float(self._goal.gap(logits) - self._goal.gap(self._source_logits))
        yield from self._move_to_boundary(change, logits, slope, tolerance=0.02, tries=12)
        self._state.rounds = 0

    def _descend(self, planned: Array, class_weights: Array) -> Querying[None]:
        """On the boundary: go as far towards `planned` as the curvature seen there allows.

        A share s of the step takes (2s - s²) `gain` off the squared norm, and making up for the
        curvature puts s² `shortfall` back.
        """
        counter, start = self._counter, self._arrays["change"]
        logits = yield from counter.query_one(self._image(planned))
        gain, size = float(norm(planned - start)) ** 2, float(start @ start)
        shortfall = max(0.0, -2 * float(np.nan_to_num(logits @ class_weights)))
        share = gain / (gain + shortfall) if gain > 0 else 1.0
        if share >= 0.85:
            share = 1.0
        slope = 2 * float(planned @ planned / np.abs(class_weights).sum())
        for _ in range(2):
            change = start + share * (planned - start)
            tolerance = max(1e-4, 0.1 * share * gain / size)
            if share < 1:
                logits = yield from counter.query_one(self._image(change))
            has_moved = yield from self._move_to_boundary(
                change, logits, slope, tolerance=tolerance, below=size
            )
            if has_moved:
                return
            share /= 3

    def _move_to_boundary(
        self,
        change: Array,
        logits: Array,
        slope: float,
        *,
        tolerance: float,
        tries: int = 4,
        below: float = math.inf,
    ) -> Querying[bool]:
        """Move to where the ray through `change` meets the boundary.

        Returns:
            Whether that point was found, with a squared norm under `below`. If not, nothing moves.
        """
        found = yield from secant(
            self._counter,
            lambda scale: self._image(scale * change),
            (1.0, logits),
            slope=slope,
            tolerance=tolerance,
            tries=tries,
        )
        if found is None or found[0] ** 2 * (change @ change) >= below:
            return False
        self._arrays |= {"change": found[0] * change, "there": found[1]}
        return True
