"""From a pair of cells to a pair of inputs that the library confirms, close to a real row."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._adapters.load import Ensemble
from .._math.forest import Array
from .._math.grid import Grid
from .._math.question import Question
from .domain import Variable
from .kernels import pair_score
from .local_search import Objective


class Witness(NamedTuple):
    """A pair that the library has confirmed."""

    pair: Array
    probabilities: Array
    start: int | None
    moved: tuple[str, ...]


def names_of(ensemble: Ensemble, variables: Sequence[Variable], chosen: Array) -> tuple[str, ...]:
    """The column names of the variables in a mask."""
    indices = (index for at in np.flatnonzero(chosen) for index in variables[at].columns)
    return tuple(ensemble.features[index] for index in sorted(indices))


class WitnessBuilder:
    """Turns pairs of cells into witnesses, for one model over one domain.

    Attributes:
        has_rows: Whether the user gave real rows. The next three are set only then.
        matrix: The rows.
        cells: Each row's cell of each variable.
        inside: Whether the row's value of that variable lies in the domain.
    """

    def __init__(
        self, ensemble: Ensemble, variables: Sequence[Variable], grid: Grid, rows: Array | None
    ) -> None:
        self.ensemble, self.variables, self.grid = ensemble, variables, grid
        self.has_rows = rows is not None
        if rows is not None:
            self.matrix = rows
            found = [variable.cells(rows, ensemble._forest) for variable in self.variables]
            self.cells = np.stack([cells for cells, _ in found], axis=1).astype(np.int32)
            self.inside = np.stack([inside for _, inside in found], axis=1)

    @cached_property
    def outputs(self) -> Array:
        """What the library gives the rows."""
        return self.ensemble._replay(self.matrix)

    def values_of(self, at: int) -> Array:
        """Values for each of a variable's cells: `(cells, columns)`."""
        return np.array(
            [np.ravel(self._value(at, cell)) for cell in range(len(self.variables[at]))]
        )

    def confirm(
        self, cells: Array, free: Array, question: Question, objective: Objective
    ) -> Witness | None:
        """Turn cells into two rows, and return them if the library shows the flip on them."""
        forest, start, options = self.ensemble._forest, None, [cells]
        if self.has_rows:
            is_same = (self.cells == cells[0]) & self.inside
            start = int(is_same[:, ~free].sum(axis=1).argmax())
            options.insert(0, self._move_towards_row(start, cells, free, objective))
        for candidate in options:
            pair, kept = np.zeros((2, len(forest.columns))), np.zeros(candidate.shape, dtype=bool)
            if start is not None:
                kept = (candidate == self.cells[start]) & self.inside[start]
            for (side, at), cell in np.ndenumerate(candidate):
                columns = list(self.variables[at].columns)
                if self.has_rows and kept[side, at]:
                    pair[side, columns] = self.matrix[start, columns]
                elif side and cell == candidate[0, at]:
                    pair[1, columns] = pair[0, columns]
                else:
                    pair[side, columns] = self._value(at, cell)
            if question.is_met(probabilities := self.ensemble._replay(pair)):
                moved = (
                    ()
                    if start is None
                    else names_of(self.ensemble, self.variables, ~kept[0] & ~free)
                )
                return Witness(pair, probabilities, start, moved)
            # If the trees were misread, raise here: discarding the pair could end in a false proof.
            self.ensemble._compare(pair)
        return None

    def _value(self, at: int, cell: int) -> Any:
        """Values for a variable's cell: a real row's, if there is one."""
        variable = self.variables[at]
        if self.has_rows:
            for row in np.flatnonzero((self.cells[:, at] == cell) & self.inside[:, at])[:1]:
                return self.matrix[row, list(variable.columns)]
        return variable.value(cell, self.ensemble._forest)

    def _move_towards_row(
        self, start: int, cells: Array, free: Array, objective: Objective
    ) -> Array:
        """Greedily give the pair the cells of real row `start`, as long as it meets the goal."""
        row, is_used = self.cells[start], self.grid.is_used()
        cells = np.where(is_used, cells, row)
        for at in [*np.flatnonzero(is_used & ~free), *np.flatnonzero(is_used & free)]:
            for sides in ([0], [1]) if free[at] else ([0, 1],):
                if (cells[sides, at] != row[at]).any():
                    trial = cells.copy()
                    trial[sides, at] = row[at]
                    cells = trial if pair_score(self.grid, objective, trial) >= 0 else cells
        return cells
