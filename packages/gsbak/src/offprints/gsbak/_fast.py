"""Our search: measure a few orthonormal directions, and go to the linear model's nearest point.

The change is kept as coefficients of the tile basis. A round probes some basis vectors, picked
where the model has been most sensitive, and a few directions that sum up all earlier probes.
Those are measured anew, so an outdated memory costs a query and cannot mislead.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.linalg import norm
from scipy import linalg
from torch import Tensor

from ._bases import tile_basis
from ._boundary import add_noise, secant
from ._goal import Array, Goal
from ._ledger import Asking, Ledger
from ._paper import first_step
from ._plan import nearest_rivals, plan
from ._sensitivity import expected_energy

_TILES = 7  # Patches along each side.
_FEWEST, _SHARE, _MOST = 24, 0.06, 256  # A round's new probes, as a share of the queries so far.
_LENGTH = 0.02  # A probe's, as a share of the change's.
_LONG_CLIMB = 150  # In queries.
_OVERSHOOT = 0.07  # A climb aims past the boundary, by this share of the source's gap.
_PULL = 0.3  # How much a climb cares for the norm, from 0 to 1.
_TRUST = 0.3  # A step must gain this share of what the linear model promised.


@dataclass(frozen=True)
class Frame:
    """Orthonormal directions: the `chosen` basis vectors, and then the rows of `others`."""

    chosen: np.ndarray
    others: Array

    @classmethod
    def spanning(cls, chosen: np.ndarray, rows: Array) -> "Frame":
        """One whose span holds the chosen basis vectors and the rows."""
        rows = rows.copy()
        rows[:, chosen] = 0
        rows = rows[rows.any(1)]
        if len(rows):
            rows /= norm(rows, axis=1, keepdims=True)
            columns, triangle, _ = linalg.qr(rows.T, mode="economic", pivoting=True)
            rows = columns.T[np.abs(triangle.diagonal()) > 1e-9]
        return cls(chosen, rows)

    def coordinates(self, change: Array) -> Array:
        return np.concatenate([change[self.chosen], self.others @ change])

    def change(self, coordinates: Array) -> Array:
        change = coordinates[..., len(self.chosen) :] @ self.others
        change[..., self.chosen] = coordinates[..., : len(self.chosen)]
        return change


def _look_rounded(changes: Array) -> bool:
    """Rounding leaves few distinct values. Many zeros alone may just be patches that are unused."""
    changes = changes[~np.isnan(changes)]
    moved = changes[changes != 0]
    if len(changes) < 12:
        return not len(moved)
    return len(np.unique(moved)) <= max(2, len(moved) / 2)


class FastSearch:
    """Its memory is the `change` and the logits `there`, the last plan's `blend`, and for each
    basis vector its `visits`, its `energy`, and the `slopes` of the likeliest classes along it.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._state, self._memory = ledger, ledger.state, ledger.state.arrays
        self._basis, self._groups = tile_basis(ledger.source, ledger.terms.reduction, _TILES)
        self._goal, self._origin = ledger.goal, ledger.at_source()
        self._tracked = self._goal.named + self._goal.contenders(self._origin, 16)
        if "change" not in self._memory:
            size = self._basis.size
            self._memory |= {name: np.zeros(size) for name in ("change", "visits", "energy")}
            self._memory |= {"there": self._origin, "blend": np.zeros_like(self._origin)}
            self._memory["slopes"] = np.zeros((len(self._tracked), size))

    def advance(self) -> Asking[None]:
        """One round."""
        state, memory, goal = self._state, self._memory, self._goal
        expected = expected_energy(self._groups, memory["energy"], memory["visits"] > 0)
        frame = self._choose(expected)
        here, logits, pull = frame.coordinates(memory["change"]), memory["there"], 1.0
        slopes = yield from self._measure(frame, here)
        if state.rounds is None:
            logits, pull = goal.handicap(logits, -_OVERSHOOT * float(goal.gap(self._origin))), _PULL
        best = plan(goal, logits, slopes, pull * here)
        self._remember(frame.chosen, slopes[: len(frame.chosen)], best.blend, expected)
        aim = frame.change(best.point + (1 - pull) * here)
        if state.rounds is not None:
            if best.point.any():
                yield from self._descend(aim, best.blend)
            state.rounds += 1
        elif best.point.any():
            yield from self._climb(aim, best.blend)
        else:
            yield from self._start_from_noise()

    def _image(self, change: Array) -> Tensor:
        return self._basis.images(change).add_(self._ledger.source)

    def _choose(self, expected: Array) -> Frame:
        """What is remembered, and sensitive basis vectors that have seldom been probed."""
        state, random = self._state, self._ledger.random()
        wanted = min(max(_FEWEST, int(_SHARE * state.queries)), _MOST, len(expected))
        count, recalled = self._ledger.afford(wanted, keep=8), self._recall()
        if state.rounds is None and state.queries > _LONG_CLIMB:
            # Long steps in a few patches soon saturate, so spread each probe over the image.
            spread = random.standard_normal((min(count, 64), len(expected))) * np.sqrt(expected)
            return Frame.spanning(np.arange(0), np.vstack([recalled, spread]))
        luck = 0.3 * random.standard_normal(len(expected))
        priority = np.log(expected) - 2 * self._memory["visits"] + luck
        return Frame.spanning(np.argpartition(-priority, count - 1)[:count], recalled)

    def _recall(self) -> Array:
        """The change, and the remembered gradients between the classes that matter."""
        slopes, matters = self._memory["slopes"], self._memory["blend"][self._tracked] != 0
        if not self._goal.targets:  # A better rival may have turned up since the first rounds.
            labels = len(self._goal.labels)
            goal = Goal(self._goal.k, tuple(range(labels)), None)
            rivals = np.arange(labels, len(slopes))
            matters[nearest_rivals(goal, self._origin[self._tracked], slopes.T, rivals)] = True
        return np.vstack([self._memory["change"], slopes[matters][1:] - slopes[matters][:1]])

    def _measure(self, frame: Frame, here: Array) -> Asking[Array]:
        """Each logit's slope in each direction. Probes widen until rounding hides little."""
        ledger, state, centre = self._ledger, self._state, self._memory["there"]
        blur = torch.finfo(ledger.image.dtype).eps * math.sqrt(ledger.image.numel())
        length = max(_LENGTH * (float(norm(here)) or first_step(ledger.source)), 2 * blur)
        # Towards the source, where the box is not in the way.
        signs = np.where(here, -np.sign(here), ledger.random().choice([-1.0, 1.0], len(here)))
        while True:
            steps = length * state.widening * signs
            points = here + np.diag(steps)
            probes = yield from ledger.ask_many(
                len(here), lambda rows, points=points: self._image(frame.change(points[rows]))
            )
            changes = self._goal.gap(probes) - self._goal.gap(centre)
            if not _look_rounded(changes) or state.widening >= 64:
                return np.nan_to_num(probes - centre) / steps[:, None]
            state.widening *= 4

    def _remember(self, chosen: np.ndarray, slopes: Array, blend: Array, expected: Array) -> None:
        memory, tracked = self._memory, slopes[:, self._tracked]
        memory["blend"], memory["slopes"][:, chosen] = blend, tracked.T
        memory["visits"][chosen] += 1
        # The spread of many classes' slopes is a steadier guide than the one slope that counts.
        shares = [each / (each.sum() or 1) for each in ((slopes @ blend) ** 2, tracked.var(1))]
        memory["energy"][chosen] = (shares[0] + shares[1]) / 2 * expected[chosen].sum()

    def _climb(self, aim: Array, blend: Array) -> Asking[None]:
        """Before the boundary: go towards the plan, as far as the linear model holds."""
        ledger, start, before = self._ledger, self._memory["change"], self._memory["there"] @ blend
        reach = min(norm(start) + first_step(ledger.source), math.sqrt(ledger.source.numel()))
        share = min(1.3, reach / (norm(aim - start) or 1))
        for _ in range(4):
            change = start + share * (aim - start)
            logits = yield from ledger.ask_one(self._image(change))
            if self._goal.met(logits):
                yield from self._enter(change, logits)
                return
            if logits @ blend - before >= _TRUST * share * -before:
                break
            share /= 2
        if not np.isnan(logits[0]):
            self._memory |= {"change": change, "there": logits}

    def _start_from_noise(self) -> Asking[None]:
        def draw() -> Tensor:
            return self._basis.images(self._ledger.random().standard_normal(self._basis.size))

        point, logits = yield from add_noise(self._ledger, draw)
        self._state.widening = 1.0
        yield from self._enter(self._basis.coefficients(point - self._ledger.source), logits)

    def _enter(self, change: Array, logits: Array) -> Asking[None]:
        slope = float(self._goal.gap(logits) - self._goal.gap(self._origin))
        yield from self._settle(change, logits, slope, tolerance=0.02, tries=12)
        self._state.rounds = 0

    def _descend(self, aim: Array, blend: Array) -> Asking[None]:
        """On the boundary: go as far towards the plan as the curvature seen there allows.

        A share s of the step takes (2s - s²) `gain` off the squared norm, and making up for the
        curvature puts s² `shortfall` back.
        """
        ledger, start = self._ledger, self._memory["change"]
        logits = yield from ledger.ask_one(self._image(aim))
        gain, size = float(norm(aim - start)) ** 2, float(start @ start)
        shortfall = max(0.0, -2 * float(np.nan_to_num(logits @ blend)))
        share = gain / (gain + shortfall) if gain > 0 else 1.0
        share, slope = 1.0 if share >= 0.85 else share, 2 * float(aim @ aim / np.abs(blend).sum())
        for _ in range(2):
            change, tolerance = start + share * (aim - start), max(1e-4, 0.1 * share * gain / size)
            if share < 1:
                logits = yield from ledger.ask_one(self._image(change))
            if (yield from self._settle(change, logits, slope, tolerance=tolerance, below=size)):
                return
            share /= 3

    def _settle(
        self,
        change: Array,
        logits: Array,
        slope: float,
        *,
        tolerance: float,
        tries: int = 4,
        below: float = math.inf,
    ) -> Asking[bool]:
        """Move to where the ray through `change` meets the boundary, if that is near enough."""
        found = yield from secant(
            self._ledger,
            lambda scale: self._image(scale * change),
            (1.0, logits),
            slope=slope,
            tolerance=tolerance,
            tries=tries,
        )
        if found is None or found[0] ** 2 * (change @ change) >= below:
            return False
        self._memory |= {"change": found[0] * change, "there": found[1]}
        return True
