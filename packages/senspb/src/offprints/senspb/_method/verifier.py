"""From a model and a domain to verdicts. A proof is a pass only if nothing casts doubt on it."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from offprints.shared.errors import InputError

from .._adapters.load import Ensemble, Feature
from .._adapters.rows import Rows
from .._math.forest import Array
from .._math.grid import make_grid
from .._math.question import Question
from .config import Solver
from .decider import Decider
from .domain import Domain, describe, variables_of
from .flips import find_flips
from .groups import grouped_columns, guessed_columns, likely_siblings, with_groups
from .kernels import compile_kernels, is_worth_compiling
from .result import Result, terms_of
from .witness import names_of


class Verifier(Decider):
    """Gives verdicts on one model over one domain. Several threads may use it at once."""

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
        variables, grid = known
        super().__init__(ensemble, variables, grid, matrix, solver or Solver(), seed)
        self.domain = describe(ensemble, domain, with_nan)
        self.row_counts: tuple[int | None, int] = None, 0  # Inside the domain, and outside.
        if matrix is not None:
            self._check_categories()
            inside = int(self._witnesses.inside.all(axis=1).sum())
            self.row_counts = inside, len(matrix) - inside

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
