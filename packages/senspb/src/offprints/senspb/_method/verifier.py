"""The pipeline: real rows, local search and bounds first, and the solver for what is left."""

import math
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offprints.shared.errors import InputError

from .._adapters.load import Ensemble, Feature
from .._adapters.rows import Rows
from .._adapters.solver_process import solutions
from .._math.forest import Array
from .._math.grid import make_grid
from .._math.question import Goal, Question, Side
from .config import Solver
from .domain import Domain, describe, variables_of
from .flips import Flips, find_flips
from .groups import grouped_columns, guessed_columns, likely_siblings, with_groups
from .kernels import SMALL, Kernel, compile_kernels, hill_climb, is_worth_compiling, pair_bound
from .local_search import Objective
from .result import Result, terms_of
from .witness import Witness, WitnessBuilder, names_of

QUICK_STEPS, LONG_STEPS = 3_000, 30_000
# Tree traversals between two checks of the deadline: a few hundredths of a second.
_WALKS_AT_ONCE = 400_000
_SOLVER_FIRST = 2.0  # Seconds that the solver gets for a small model before anything is compiled.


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
        allow_missing: bool | None,
        rows: Rows | None = None,
        solver: Solver | None = None,
        seed: int = 0,
    ) -> None:
        for name, given, kind in (("domain", domain, Domain), ("solver", solver, Solver)):
            if not isinstance(given, kind | None):
                raise InputError(f"`{name}` is {given!r:.60}. Give a `{kind.__name__}(...)`.")
        ensemble._check_unchanged()
        self._rows, self._allow_missing, self._given = rows, allow_missing, domain or Domain()
        forest = ensemble._forest
        matrix = None if rows is None else rows.matrix(forest)
        domain = with_groups(ensemble, self._given, matrix)
        self._grouped = grouped_columns(ensemble, domain)
        self._guessed = guessed_columns(ensemble, self._given, domain)
        with_nan = _columns_with_nan(ensemble, matrix, allow_missing)
        if not allow_missing:
            listed = (name for name, ends in domain.bounds.items() if isinstance(ends[0], str))
            with_nan -= self._grouped | set(ensemble._columns(listed))
        key = repr((domain, sorted(with_nan)))
        if (known := ensemble._grids.get(key)) is None:
            variables = variables_of(ensemble, domain, with_nan)
            ensemble._grids = {key: (known := (variables, make_grid(forest, variables)))}
        self.ensemble, (self.variables, self.grid) = ensemble, known
        self.solver, self._seed = solver or Solver(), seed
        self.domain = describe(ensemble, domain, with_nan)
        self._witnesses = WitnessBuilder(ensemble, self.variables, self.grid, matrix)
        self.row_counts: tuple[int | None, int] = None, 0  # Inside the domain, and outside.
        if matrix is not None:
            self._check_categories()
            inside = int(self._witnesses.inside.all(axis=1).sum())
            self.row_counts = inside, len(matrix) - inside
        # A small model may be interpreted, and has less to search.
        self._quick_steps = QUICK_STEPS // (5 if len(self.grid.variable) <= SMALL else 1)
        self._flips: dict[bytes, Flips] = {}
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

    def check(self, free: Array, question: Question, timeout: float) -> Result:
        """Decide, and return the verdict with its question, its domain and any pair."""
        if is_worth_compiling(self.grid):
            compile_kernels(self.grid)
        flips = None
        if self._witnesses.has_rows:
            flips = find_flips(self._witnesses, free, question, self._seed)
            self._flips[free.tobytes()] = flips
        start = time.monotonic()
        outcome = self.decide(free, question, start + timeout)
        is_proved = outcome.witness is None and outcome.decided_by is not None
        doubt = self._doubt(free, question, start + timeout) if is_proved else None
        # A model that always gives one decision is insensitive to everything, which is no pass.
        # Nor is one to features that the domain does not let vary.
        can_vary = not all(self.variables[index].is_pinned for index in np.flatnonzero(free))
        passes = (
            is_proved and not doubt and can_vary and self._could_flip(question, start + timeout)
        )
        unreached = []
        if outcome.witness is None and (self.solver.shortcuts or not passes):
            goals = (goal for goal in question.goals() if not goal.is_joint)
            sides = {side.words: side for goal in goals for side in goal.sides}
            deadline = min(start + timeout, time.monotonic() + timeout / 4)
            unreached = [words for words in sides if self._is_unreached(sides[words], deadline)]
        result = Result(
            "insensitive" if passes else "unknown",
            self.names(free),
            *terms_of(question),
            self.domain,
            self.ensemble._replayed_on,
            unreached=tuple(unreached),
            decided_by=outcome.decided_by,
            seconds=time.monotonic() - start,
            difference=question.difference,
            doubt=doubt,
        )
        if flips:
            is_settled = can_vary and not doubt and (self._with_siblings(free) == free).all()
            is_whole = bool(flips.is_complete and is_settled)
            result = replace(
                result,
                flipped_rows=len(flips.flipped),
                flipped=tuple(flips.flipped.tolist()),
                counted_rows=self.row_counts[0],
                outside_rows=self.row_counts[1],
                is_count_exact=is_whole or (passes and not question.gap),
            )
        if (witness := outcome.witness) is None:
            return result
        labels = self.ensemble.classes
        winners = question.decisions(witness.probabilities) if labels else ()
        return replace(
            result,
            verdict="sensitive",
            records=self.ensemble._records(witness.pair),
            decisions=tuple(labels[winner] for winner in winners),
            **witness._asdict(),
        )

    def _check_categories(self) -> None:
        """Refuse rows that hold what is no category, as they could not be in any domain."""
        bounded = self.ensemble._columns(self._given.bounds)
        for variable, inside in zip(self.variables, self._witnesses.inside.T, strict=True):
            at = variable.columns[0]
            values = self._witnesses.matrix[:, at]
            column, strays = self.ensemble._forest.columns[at], ~inside & ~np.isnan(values)
            if column.levels and len(variable.columns) == 1 and at not in bounded and strays.any():
                raise InputError(
                    f"Row {strays.argmax()} has {values[strays][0]:g} for {column.name!r}, which "
                    "is none of its categories. Give a DataFrame with their labels."
                )

    def _doubt(self, free: Array, question: Question, deadline: float) -> str | None:
        """What the user must say, if a proof rests on something that the model does not record."""
        forest, wider, names = self.ensemble._forest, self._with_siblings(free), self.names(free)
        if (wider != free).any() and not self._proves(wider, question, deadline):
            return (
                f"By their names or places, {', '.join(self.names(wider)):.200} may be one one-hot "
                "group, and that is not proved insensitive. Give more rows, or name the group. A "
                "flag that stands alone is an at-most-one group of its own."
            )
        if guessed := sorted(self._guessed.intersection(self.ensemble._columns(names))):
            alone = [*self._given.at_most_one, *([column] for column in guessed)]
            twin = self._twin(self.ensemble, replace(self._given, at_most_one=alone))
            if not twin._proves(twin.free(names), question, deadline):
                return (
                    f"That is proved only if {', '.join(names):.200} are one one-hot group, as the "
                    "rows suggest. Name the group, or each flag as an at-most-one group of its own."
                )
        if forest.zeros_in_doubt:
            twin = self._sparse_twin
            asked = replace(question, forest=twin.ensemble._forest)
            if not twin._proves(twin.free(names), asked, deadline):
                return (
                    "That is proved for dense rows only. XGBoost takes the zeros of a sparse "
                    "matrix for missing, and does not record which it is fed. Say so with "
                    "`load(model, missing=0)` or --missing 0 for sparse, and with NaN for dense."
                )
        return None

    def _with_siblings(self, free: Array) -> Array:
        """The mask with the flags that may be in one group with its own."""
        forest, siblings = self.ensemble._forest, []
        rows = self._witnesses.matrix if self._witnesses.has_rows else None
        for column in self.ensemble._columns(self.names(free)):
            siblings += likely_siblings(forest, column, self._grouped, rows)
        return free | self.free(siblings)

    def _proves(self, free: Array, question: Question, deadline: float) -> bool:
        outcome = self.decide(free, question, deadline)
        return outcome.witness is None and outcome.decided_by is not None

    @cached_property
    def _sparse_twin(self) -> "Verifier":
        """A verifier of the same model when it is fed sparse matrices."""
        return self._twin(self.ensemble._suited_to(self._rows, is_sparse=True), self._given)

    def _twin(self, ensemble: Ensemble, domain: Domain) -> "Verifier":
        return Verifier(
            ensemble,
            domain,
            allow_missing=self._allow_missing,
            rows=self._rows,
            solver=self.solver,
            seed=self._seed,
        )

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


def _columns_with_nan(
    ensemble: Ensemble, rows: Array | None, allow_missing: bool | None
) -> set[int]:
    """As the user says, or else where the rows have NaN or the model shows that it has seen it."""
    forest = ensemble._forest
    accepted = {at for at in range(len(forest.columns)) if forest.accepts_nan(at)}
    in_rows = set() if rows is None else set(np.flatnonzero(np.isnan(rows).any(axis=0)).tolist())
    if refused := in_rows - accepted:
        raise InputError(
            f"The rows lack values of {ensemble.features[min(refused)]!r}, and the model refuses "
            "NaN there. Fill them in, or give the Pipeline that does."
        )
    if allow_missing is None:
        return in_rows | (forest.seen_nan & accepted)
    if allow_missing and not accepted:
        raise InputError("This model refuses NaN, so `allow_missing` cannot be honoured.")
    return accepted if allow_missing else set()
