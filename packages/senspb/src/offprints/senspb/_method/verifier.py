"""The pipeline: real rows, local search and bounds first, and the solver for what is left."""

import math
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from .._adapters.load import Ensemble, Feature
from .._adapters.solver_process import solutions
from .._math.forest import Array
from .._math.grid import make_grid
from .._math.pair_bound import pair_bound
from .._math.question import Goal, Question, Side
from .config import Solver
from .domain import Domain, describe, variables_of
from .local_search import Objective, hill_climb, vary_features
from .result import Result
from .witness import Witness, WitnessBuilder, names_of

QUICK_STEPS, LONG_STEPS = 3_000, 30_000
# Tree traversals between two checks of the deadline: a few hundredths of a second.
_WALKS_AT_ONCE = 400_000


@dataclass(frozen=True)
class Outcome:
    """Which step decided a question, if any did. A decision without a witness is a proof."""

    decided_by: str | None = None
    witness: Witness | None = None


class Verifier:
    """Decides questions about one model over one domain. Several threads may use it at once."""

    def __init__(
        self,
        ensemble: Ensemble,
        domain: Domain | None,
        *,
        allow_missing: bool,
        rows: Any = None,
        solver: Solver | None = None,
        seed: int = 0,
    ) -> None:
        for name, given, kind in (("domain", domain, Domain), ("solver", solver, Solver)):
            if not isinstance(given, kind | None):
                raise InputError(f"`{name}` is {given!r:.60}. Give a `{kind.__name__}(...)`.")
        ensemble._check_unchanged()
        domain, forest = domain or Domain(), ensemble._forest
        key = repr((domain, bool(allow_missing)))
        if (known := ensemble._grids.get(key)) is None:
            variables = variables_of(ensemble, domain, allow_missing=allow_missing)
            ensemble._grids = {key: (known := (variables, make_grid(forest, variables)))}
        self.ensemble, (self.variables, self.grid) = ensemble, known
        self.solver, self._seed = solver or Solver(), seed
        self.domain = describe(ensemble, domain, allow_missing=allow_missing)
        self._witnesses = WitnessBuilder(ensemble, self.variables, self.grid, rows)
        self._flipping: set[tuple] = set()  # The questions that all features together meet.
        self._reaches: dict[bytes, bool] = {}
        self._bounds: dict[tuple[bytes, bytes], float] = {}

    def free(self, features: Iterable[Feature]) -> Array:
        """A mask of the variables in which the rows may differ: those that hold the features."""
        columns = set(self.ensemble._columns(features))
        return np.array([not columns.isdisjoint(variable.columns) for variable in self.variables])

    def names(self, chosen: Array) -> tuple[str, ...]:
        """The column names of the variables in a mask."""
        return names_of(self.ensemble, self.variables, chosen)

    def compile(self) -> None:
        """Have Numba compile, or load what it compiled, before any clock starts."""
        objective = Objective(np.zeros((2, len(self.grid.variable), 1)), np.zeros((2, 1)))
        free, none = np.zeros(len(self.variables), dtype=bool), np.zeros(0, dtype=np.int64)
        pair = np.zeros((2, len(free)), dtype=np.int32)
        hill_climb(self.grid, objective, free, none, pair, 0, 0)
        pair_bound(self.grid, np.zeros(1), np.zeros(1), free, 0, 0)
        if self._witnesses.rows is not None:
            vary_features(self.grid, objective, none, pair[None])

    def check(self, free: Array, question: Question, timeout: float) -> Result:
        """Decide, and return the verdict with its question, its domain and any pair."""
        start = time.monotonic()
        outcome = self.decide(free, question, start + timeout)
        is_proved = outcome.witness is None and outcome.decided_by is not None
        # A model that always gives one decision is insensitive to everything, which is no pass.
        # Nor is one to features that the domain does not let vary.
        can_vary = not all(self.variables[index].is_pinned for index in np.flatnonzero(free))
        passes = is_proved and can_vary and self._could_flip(question, start + timeout)
        unreached = []
        if outcome.witness is None and (self.solver.shortcuts or not passes):
            sides = {side.words: side for goal in question.goals() for side in goal.sides}
            deadline = min(start + timeout, time.monotonic() + timeout / 4)
            unreached = [words for words in sides if self._is_unreached(sides[words], deadline)]
        result = Result(
            "insensitive" if passes else "unknown",
            self.names(free),
            question.gap,
            question.binary_threshold,
            question.classes,
            self.domain,
            self.ensemble._replayed_on,
            unreached=tuple(unreached),
            decided_by=outcome.decided_by,
            seconds=time.monotonic() - start,
        )
        if (witness := outcome.witness) is None:
            return result
        columns = self.ensemble._forest.columns
        records = tuple(
            {column.name: column.label(value) for column, value in zip(columns, row, strict=True)}
            for row in witness.pair.tolist()
        )
        return replace(result, verdict="sensitive", records=records, **witness._asdict())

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
            goals = [g for g in goals if not any(self._is_unreached(s, soon) for s in g.sides)]
            reason = "unreached"
            soon = time.monotonic() + (deadline - time.monotonic()) / 4
            for goal in goals:
                if witness := self._search(free, question, goal, LONG_STEPS, soon):
                    return Outcome("search", witness)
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
        for goal in goals if steps and self._witnesses.rows is not None else ():
            if witness := self._vary_rows(free, question, goal, deadline):
                return Outcome("rows", witness), []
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
        base = self.ensemble._forest.base
        return self.grid, goal, free, self.solver._form, self.solver.precision, base

    def _objective(self, sides: Iterable[Side]) -> Objective:
        weights, bounds = zip(
            *((self.grid.value @ s.matrix.T, s.bounds) for s in sides), strict=True
        )
        return Objective(np.stack(weights), np.stack(bounds))

    def _hill_climb(
        self, objective: Objective, free: Array, steps: int, deadline: float
    ) -> Array | None:
        generator, grid = np.random.default_rng([self._seed, steps]), self.grid
        used = np.flatnonzero(grid.is_used())
        start = (
            generator.integers(grid.cells)
            if self._witnesses.rows is None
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
            seed = int(generator.integers(2**31))
            if hill_climb(grid, objective, free, used, pair, min(at_once, steps - done), seed) >= 0:
                return pair
        return None

    def _search(
        self, free: Array, question: Question, goal: Goal, steps: int, deadline: float
    ) -> Witness | None:
        """Find a pair by local search, and confirm it on the library."""
        if not steps or time.monotonic() > deadline:
            return None
        objective = self._objective(goal.sides)
        # A pair on the very edge may fail in the library's rounding. Then aim further in.
        safe = Objective(
            objective.weights,
            2 * objective.bounds - np.stack([side.relaxed for side in goal.sides]),
        )
        for target in (objective, safe):
            if (cells := self._hill_climb(target, free, steps, deadline)) is None:
                break
            if witness := self._witnesses.confirm(cells, free, question, target):
                return witness
        return None

    def _vary_rows(
        self, free: Array, question: Question, goal: Goal, deadline: float
    ) -> Witness | None:
        """A pair that is one of the rows in all other features."""
        if time.monotonic() > deadline:
            return None
        objective, varied = self._objective(goal.sides), np.flatnonzero(free & self.grid.is_used())
        rows = np.flatnonzero(self._witnesses.inside[:, ~free].all(axis=1))
        soon = time.monotonic() + (deadline - time.monotonic()) / 4
        at_once = max(1, _WALKS_AT_ONCE // len(self.grid.roots) // (1 + len(varied)))
        for first in range(0, len(rows), at_once):
            if time.monotonic() > soon:
                break
            pairs = self._witnesses.cells[rows[first : first + at_once], None].repeat(2, axis=1)
            scores = vary_features(self.grid, objective, varied, pairs)
            best = pairs[scores.argmax()]
            if scores.max() >= 0 and (
                witness := self._witnesses.confirm(best, free, question, objective)
            ):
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
                self._search(free, question, goal, QUICK_STEPS, deadline)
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
            elif self._hill_climb(objective, none, QUICK_STEPS, deadline) is not None:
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
        objective, arguments = self._objective(goal.sides), self.encoding_arguments(free, goal)
        with closing(solutions(self.solver.name, arguments, deadline)) as found:
            witnesses = (
                self._witnesses.confirm(cells, free, question, objective) for cells in found
            )
            return next(filter(None, witnesses), None)
