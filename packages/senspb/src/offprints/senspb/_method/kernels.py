"""The inner loops, interpreted for a small model until compiling them would pay.

Numba needs several seconds on first use, and half a second to load its cache in each process.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from .._math.grid import Grid
from .._math.pair_bound import pair_bound as _pair_bound
from . import local_search

SMALL = 8_000  # Nodes.
_INTERPRETED_SECONDS = 1.5
_LISTED = ("variable", "cut", "offset", "table", "left", "right", "roots", "variable_roots")


class Kernel:
    """A function of a grid that gives the same results compiled and interpreted."""

    is_compiled = False  # This and the next hold for all kernels of the process.
    interpreted_seconds = 0.0

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.compiled = function, njit(cache=True, nogil=True)(function)

    def __call__(self, grid: Grid, *arguments: Any) -> Any:
        """Run it in the process's present way."""
        if Kernel.is_compiled:
            return self.compiled(grid, *arguments)
        start = time.monotonic()
        # Python indexes lists faster than arrays.
        listed = grid._replace(**{name: getattr(grid, name).tolist() for name in _LISTED})
        result = self._function(listed, *arguments)
        Kernel.interpreted_seconds += time.monotonic() - start
        return result


hill_climb, pair_score = Kernel(local_search.hill_climb), Kernel(local_search.pair_score)
pair_bound, best_cells = Kernel(_pair_bound), Kernel(local_search.best_cells).compiled


def is_worth_compiling(grid: Grid) -> bool:
    """Whether the model is large, or this process keeps asking."""
    return len(grid.variable) > SMALL or Kernel.interpreted_seconds > _INTERPRETED_SECONDS


def compile_kernels(grid: Grid) -> None:
    """Have Numba compile them, or load what it compiled, for the rest of the process."""
    if Kernel.is_compiled:
        return
    objective = local_search.Objective(np.zeros((2, len(grid.variable), 1)), np.zeros((2, 1)))
    free, none = np.zeros(len(grid.cells), dtype=bool), np.zeros(0, dtype=np.int64)
    pair = np.zeros((2, len(free)), dtype=np.int32)
    hill_climb.compiled(grid, objective, free, none, pair, 0, 1)
    pair_score.compiled(grid, objective, pair)
    pair_bound.compiled(grid, np.zeros(1), np.zeros(1), free, 0, 0)
    Kernel.is_compiled = True
