"""The pipeline: real rows, local search and bounds first, and the solver for what is left."""

import math
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from ._domain import Domain, describe, variables_of
from ._ensemble import Ensemble, Feature
from ._forest import Array
from ._goal import Goal, Question, Side
from ._grid import make_grid
from ._pair_bound import pair_bound
from ._result import Result
from ._search import Aim, climb, vary
from ._solver import Solver, solutions
from ._witness import Witness, Witnesses, names_of

QUICK_STEPS, LONG_STEPS = 3_000, 30_000
# Trees walked between two looks at the clock: a few hundredths of a second.
_WALKS_AT_ONCE = 400_000


@dataclass(frozen=True)
class Outcome:
    """What decided a question, if anything did. Without a witness, that is a proof."""

    decided_by: str | None = None
    witness: Witness | None = None


class Verifier:
    """One model over one domain. Several threads may ask it at once."""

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
        self._witnesses = Witnesses(ensemble, self.variables, self.grid, rows)
        self._reaches: dict[bytes, bool] = {}
        self._bounds: dict[tuple[bytes, bytes], float] = {}

    def free(self, features: Iterable[Feature]) -> Array:
        """For each variable, whether it holds one of the features."""
        columns = set(self.ensemble._columns(features))
        return np.array([not columns.isdisjoint(own.columns) for own in self.variables])

    def names(self, chosen: Array) -> tuple[str, ...]:
        """The columns of some variables."""
        return names_of(self.ensemble, self.variables, chosen)

    def compile(self) -> None:
        """Have Numba compile, or load what it compiled, before any clock starts."""
        aim = Aim(np.zeros((2, len(self.grid.variable), 1)), np.zeros((2, 1)))
        free, none = np.zeros(len(self.variables), dtype=bool), np.zeros(0, dtype=np.int64)
        pair = np.zeros((2, len(free)), dtype=np.int32)
        climb(self.grid, aim, free, none, pair, 0, 0)
        pair_bound(self.grid, np.zeros(1), np.zeros(1), free, 0, 0)
        if self._witnesses.rows is not None:
            vary(self.grid, aim, none, pair[None])

    def check(self, free: Array, question: Question, timeout: float) -> Result:
        """Decide, and say on what terms."""
        start = time.monotonic()
        outcome = self.decide(free, question, start + timeout)
        unreached = []
        if outcome.witness is None and self.solver.shortcuts:
            sides = {side.words: side for goal in question.goals() for side in goal.sides}
            deadline = min(start + timeout, time.monotonic() + timeout / 4)
            unreached = [words for words in sides if self._is_unreached(sides[words], deadline)]
        result = Result(
            "insensitive" if outcome.decided_by else "unknown",
            self.names(free),
            question.gap,
            question.threshold if len(self.ensemble.classes) == 2 else None,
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
            {own.name: own.label(value) for own, value in zip(columns, row, strict=True)}
            for row in witness.pair.tolist()
        )
        return replace(result, verdict="sensitive", records=records, **witness._asdict())

    def decide(self, free: Array, question: Question, deadline: float) -> Outcome:
        """The whole pipeline."""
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
            # Half of what is left, so that one hard goal does not keep an easy pair from the rest.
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

    def encoding_of(self, free: Array, goal: Goal) -> tuple:
        """The arguments of the `Encoding`."""
        base = self.ensemble._forest.base
        return self.grid, goal, free, self.solver._form, self.solver.precision, base

    def _aim(self, sides: Iterable[Side]) -> Aim:
        weights, bounds = zip(
            *((self.grid.value @ s.matrix.T, s.bounds) for s in sides), strict=True
        )
        return Aim(np.stack(weights), np.stack(bounds))

    def _climb(self, aim: Aim, free: Array, steps: int, deadline: float) -> Array | None:
        generator, grid = np.random.default_rng([self._seed, steps]), self.grid
        used = np.flatnonzero(grid.is_used())
        start = (
            generator.integers(grid.cells)
            if self._witnesses.rows is None
            else generator.choice(self._witnesses.cells)
        )
        pair = np.stack([start, start]).astype(np.int32)
        # At least the five sweeps after which it would start again in any case.
        at_once = max(1, 5 * len(used), _WALKS_AT_ONCE * len(used) // max(1, len(grid.users)))
        for done in range(0, steps, at_once):
            if time.monotonic() > deadline:
                break
            seed = int(generator.integers(2**31))
            if climb(grid, aim, free, used, pair, min(at_once, steps - done), seed) >= 0:
                return pair
        return None

    def _search(
        self, free: Array, question: Question, goal: Goal, steps: int, deadline: float
    ) -> Witness | None:
        if not steps or time.monotonic() > deadline:
            return None
        aim = self._aim(goal.sides)
        # A pair on the very edge may fail in the library's rounding. Then aim further in.
        safe = Aim(aim.weights, 2 * aim.bounds - np.stack([side.loose for side in goal.sides]))
        for own in (aim, safe):
            if (cells := self._climb(own, free, steps, deadline)) is None:
                break
            if witness := self._witnesses.confirm(cells, free, question, own):
                return witness
        return None

    def _vary_rows(
        self, free: Array, question: Question, goal: Goal, deadline: float
    ) -> Witness | None:
        """A pair that is one of the rows in all other features."""
        if time.monotonic() > deadline:
            return None
        aim, varied = self._aim(goal.sides), np.flatnonzero(free & self.grid.is_used())
        rows = np.flatnonzero(self._witnesses.inside[:, ~free].all(axis=1))
        soon = time.monotonic() + (deadline - time.monotonic()) / 4
        at_once = max(1, _WALKS_AT_ONCE // len(self.grid.roots) // (1 + len(varied)))
        for first in range(0, len(rows), at_once):
            if time.monotonic() > soon:
                break
            pairs = self._witnesses.cells[rows[first : first + at_once], None].repeat(2, axis=1)
            scores = vary(self.grid, aim, varied, pairs)
            best = pairs[scores.argmax()]
            if scores.max() >= 0 and (
                witness := self._witnesses.confirm(best, free, question, aim)
            ):
                return witness
        return None

    def _pair_bound(self, free: Array, goal: Goal, deadline: float) -> float:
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

    def _is_unreached(self, side: Side, deadline: float) -> bool:
        """Whether it is proved that no input at all meets one side."""
        if (key := side.matrix.tobytes() + side.loose.tobytes()) not in self._reaches:
            if time.monotonic() > deadline:
                return False
            aim, none = self._aim([side, side]), np.zeros(len(self.variables), dtype=bool)
            if (
                self.grid.best(aim.weights[0])[self.grid.roots[:-1]].sum(axis=0) < side.loose
            ).any():
                self._reaches[key] = False
            elif self._climb(aim, none, QUICK_STEPS, deadline) is not None:
                self._reaches[key] = True
            else:
                nothing = Side(side.matrix[:0], side.bounds[:0], side.loose[:0], "")
                arguments = self.encoding_of(none, Goal((side, nothing), side.matrix[0], -math.inf))
                try:
                    with closing(solutions(self.solver.name, arguments, deadline)) as found:
                        self._reaches[key] = next(found, None) is not None
                except TimeoutError:
                    self._reaches[key] = True  # Not proved, and not worth another try.
        return not self._reaches[key]

    def _solve(
        self, free: Array, question: Question, goal: Goal, deadline: float
    ) -> Witness | None:
        aim, arguments = self._aim(goal.sides), self.encoding_of(free, goal)
        with closing(solutions(self.solver.name, arguments, deadline)) as found:
            witnesses = (self._witnesses.confirm(cells, free, question, aim) for cells in found)
            return next(filter(None, witnesses), None)
