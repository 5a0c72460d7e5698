"""Decide a question by the cheapest step that can: the rows, a search, a bound or the solver."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from offprints.shared.errors import InputError

from .._adapters.load import Ensemble
from .._adapters.solver_process import solutions
from .._math.forest import Array
from .._math.grid import Grid
from .._math.question import Goal, Question, Side
from .config import Solver
from .domain import Variable
from .flips import Flips
from .kernels import SMALL, Kernel, compile_kernels, hill_climb, pair_bound
from .local_search import Objective
from .witness import Witness, WitnessBuilder

QUICK_STEPS, LONG_STEPS = 3_000, 30_000
# Tree traversals between two checks of the deadline: a few hundredths of a second.
_WALKS_AT_ONCE = 400_000
_SOLVER_FIRST = 2.0  # Seconds that the solver gets for a small model before anything is compiled.


@dataclass(frozen=True)
class Outcome:
    """Which step decided a question, if any did. A decision without a witness is a proof."""

    decided_by: str | None = None
    witness: Witness | None = None


class Decider:
    """Finds a pair on a grid, or proves that there is none. Several threads may use it at once."""

    def __init__(
        self,
        ensemble: Ensemble,
        variables: Sequence[Variable],
        grid: Grid,
        rows: Array | None,
        solver: Solver,
        seed: int,
    ) -> None:
        self.ensemble, self.variables, self.grid = ensemble, variables, grid
        self.solver, self._seed = solver, seed
        self._witnesses = WitnessBuilder(ensemble, variables, grid, rows)
        # A small model may be interpreted, and has less to search.
        self._quick_steps = QUICK_STEPS // (5 if len(self.grid.variable) <= SMALL else 1)
        self._flips: dict[bytes, Flips] = {}
        self._flipping: set[tuple] = set()  # The questions that all features together meet.
        self._reaches: dict[bytes, bool] = {}
        self._bounds: dict[tuple[bytes, bytes], float] = {}

    def decide(self, free: Array, question: Question, deadline: float) -> Outcome:
        """Try the shortcuts, and give the solver the goals that they leave open."""
        goals, reason = question.goals(), "unused"
        if not (free & self.grid.is_used()).any():
            return Outcome(reason)
        if self.solver.shortcuts:
            outcome, goals = self.shortcut(free, question, deadline)
            if outcome.decided_by:
                return outcome
            soon = time.monotonic() + (deadline - time.monotonic()) / 4
            goals = [
                goal
                for goal in goals
                if goal.is_joint or not any(self._is_unreached(side, soon) for side in goal.sides)
            ]
            reason = "unreached"
            if goals and not Kernel.is_compiled:
                soon = min(deadline, time.monotonic() + _SOLVER_FIRST)
                outcome = self._solve_all(free, question, goals, soon, reason)
                if outcome.decided_by or time.monotonic() >= deadline:
                    return outcome
                compile_kernels(self.grid)
            soon = time.monotonic() + (deadline - time.monotonic()) / 4
            for goal in goals:
                if witness := self._search(free, question, goal, LONG_STEPS, soon):
                    return Outcome("search", witness)
        return self._solve_all(free, question, goals, deadline, reason)

    def _solve_all(
        self, free: Array, question: Question, goals: list[Goal], deadline: float, reason: str
    ) -> Outcome:
        while goals and time.monotonic() < deadline:
            # Half of the time left, so that a hard goal leaves time for an easy one after it.
            goal, *goals = goals
            share = (deadline - time.monotonic()) / (2 if goals else 1)
            try:
                if witness := self._solve(free, question, goal, time.monotonic() + share):
                    return Outcome("solver", witness)
                reason = "solver"
            except TimeoutError:
                goals.append(goal)
        return Outcome(None if goals else reason)

    def shortcut(
        self, free: Array, question: Question, deadline: float, *, steps: int = QUICK_STEPS
    ) -> tuple[Outcome, list[Goal]]:
        """What the rows, a short search and the bounds decide, and the goals that they leave."""
        goals = question.goals()
        if steps and (witness := self._flipping_row(free, question)):
            return Outcome("rows", witness), []
        steps = min(steps, self._quick_steps)
        left = []
        for goal in goals:
            # Most pairs turn up at once, and then the bound would cost more than the search.
            if witness := self._search(free, question, goal, steps // 10, deadline):
                return Outcome("search", witness), []
            if self._pair_bound(free, goal, deadline) >= goal.distance:
                left.append(goal)
        for goal in left:
            if witness := self._search(free, question, goal, steps, deadline):
                return Outcome("search", witness), []
        return Outcome(None if left else "bound"), left

    def encoding_arguments(self, free: Array, goal: Goal) -> tuple:
        """The arguments from which the solver's process builds the `Encoding`."""
        if goal.is_joint and self.solver.encoding == "paper":
            raise InputError("The paper's encoding is for classifiers. Use the strengthened one.")
        base = self.ensemble._forest.base
        return self.grid, goal, free, self.solver._form, self.solver.precision, base

    def _objective(self, sides: Iterable[Side], *, is_joint: bool = False) -> Objective:
        weights, bounds = zip(
            *((self.grid.value @ s.matrix.T, s.bounds) for s in sides), strict=True
        )
        return Objective(np.stack(weights), np.stack(bounds), is_joint)

    def _hill_climb(
        self, objective: Objective, free: Array, steps: int, deadline: float
    ) -> Array | None:
        generator, grid = np.random.default_rng([self._seed, steps]), self.grid
        used = np.flatnonzero(grid.is_used())
        start = (
            generator.integers(grid.cells)
            if not self._witnesses.has_rows
            else generator.choice(self._witnesses.cells)
        )
        pair = np.stack([start, start]).astype(np.int32)
        # Each call makes at least five sweeps, after which the search restarts in any case.
        at_once = max(
            1, 5 * len(used), _WALKS_AT_ONCE * len(used) // max(1, len(grid.variable_roots))
        )
        for done in range(0, steps, at_once):
            if time.monotonic() > deadline:
                break
            seed = int(generator.integers(1, 2**31 - 1))
            if hill_climb(grid, objective, free, used, pair, min(at_once, steps - done), seed) >= 0:
                return pair
        return None

    def _search(
        self, free: Array, question: Question, goal: Goal, steps: int, deadline: float
    ) -> Witness | None:
        """Find a pair by local search, and confirm it on the library."""
        if not steps or time.monotonic() > deadline:
            return None
        objective = self._objective(goal.sides, is_joint=goal.is_joint)
        # A pair on the very edge may fail in the library's rounding. Then aim further in.
        relaxed = np.stack([side.relaxed for side in goal.sides])
        safe = objective._replace(bounds=2 * objective.bounds - relaxed)
        for target in (objective, safe):
            if (cells := self._hill_climb(target, free, steps, deadline)) is None:
                break
            if witness := self._witnesses.confirm(cells, free, question, target):
                return witness
        return None

    def _flipping_row(self, free: Array, question: Question) -> Witness | None:
        """A pair that is one of the rows in all other features."""
        flips = self._flips.get(free.tobytes())
        if flips is None or not flips.leads.size:
            return None
        ways = question.pairs if len(self.ensemble.classes) > 2 else [(0, 1)]
        for goal, way in zip(question.goals(), ways, strict=True):
            row = question.merits(flips.leads[list(way)]).argmax()
            pair = self._witnesses.cells[flips.rows[[row, row]]]
            pair[:, flips.varied] = flips.cells[list(way), row]
            objective = self._objective(goal.sides, is_joint=goal.is_joint)
            if witness := self._witnesses.confirm(pair, free, question, objective):
                return witness
        return None

    def _pair_bound(self, free: Array, goal: Goal, deadline: float) -> float:
        """An upper bound on the difference of the rows' margins. It is infinite on a timeout."""
        if (key := (free.tobytes(), goal.direction.tobytes())) not in self._bounds:
            if time.monotonic() > deadline:
                return math.inf
            weights, trees, total = self.grid.value @ goal.direction, len(self.grid.roots) - 1, 0.0
            least, at_once = -self.grid.best(-weights), max(1, 50_000 * trees // len(weights))
            for first in range(0, trees, at_once):
                if time.monotonic() > deadline:
                    return math.inf
                last = min(first + at_once, trees)
                total += pair_bound(self.grid, weights, least, free, first, last)
            self._bounds[key] = total
        return self._bounds[key]

    def _could_flip(self, question: Question, deadline: float) -> bool:
        """Whether the library confirms a pair of inputs that may differ in every feature."""
        if (key := (question.gap, question.threshold, question.pairs)) not in self._flipping:
            free = np.ones(len(self.variables), dtype=bool)
            searches = (
                self._search(free, question, goal, self._quick_steps, deadline)
                for goal in (question.goals() if self.grid.is_used().any() else ())
            )
            if any(searches) or self.decide(free, question, deadline).witness:
                self._flipping.add(key)
        return key in self._flipping

    def _is_unreached(self, side: Side, deadline: float) -> bool:
        """Whether it is proved that no input at all meets one side."""
        if (key := side.matrix.tobytes() + side.relaxed.tobytes()) not in self._reaches:
            if time.monotonic() > deadline:
                return False
            objective = self._objective([side, side])
            none = np.zeros(len(self.variables), dtype=bool)
            best_sums = self.grid.best(objective.weights[0])[self.grid.roots[:-1]].sum(axis=0)
            if (best_sums < side.relaxed).any():
                self._reaches[key] = False
            elif self._hill_climb(objective, none, self._quick_steps, deadline) is not None:
                self._reaches[key] = True
            else:
                nothing = Side(side.matrix[:0], side.bounds[:0], side.relaxed[:0], "")
                arguments = self.encoding_arguments(
                    none, Goal((side, nothing), side.matrix[0], -math.inf)
                )
                try:
                    with closing(solutions(self.solver.name, arguments, deadline)) as found:
                        self._reaches[key] = next(found, None) is not None
                except TimeoutError:
                    self._reaches[key] = True  # Not proved, and not worth another try.
        return not self._reaches[key]

    def _solve(
        self, free: Array, question: Question, goal: Goal, deadline: float
    ) -> Witness | None:
        """The solver's first pair that the library confirms, or None, which is a proof."""
        objective, arguments = (
            self._objective(goal.sides, is_joint=goal.is_joint),
            self.encoding_arguments(free, goal),
        )
        with closing(solutions(self.solver.name, arguments, deadline)) as found:
            witnesses = (
                self._witnesses.confirm(cells, free, question, objective) for cells in found
            )
            return next(filter(None, witnesses), None)
