"""Train the cells that a sweep asks for, a stack at a time, within its time budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from offprints.shared.io.cache import Cache
from offprints.shared.io.formats import parsing

from .problem import Problem
from .regimes import Cell, Goal, sort_column
from .training import Point, train_stack

Columns = dict[float, list[Cell]]  # The runs of each γ.


class Runner:
    """Trains cells a stack at a time, caches each stack's scores and reports progress.

    Attributes:
        total: An estimate of all runs, for the progress.
    """

    def __init__(
        self, folder: Path | None, progress: Callable[[int, int], None] | None, deadline: float
    ) -> None:
        self._folder, self._cache, self._deadline = folder, Cache(folder), deadline
        self._progress, self._done, self.total = progress, 0, 0

    def explore(
        self,
        problem: Problem,
        goal: Goal,
        gammas: Sequence[float],
        next_points: Callable[[Columns], list[Point]],
    ) -> Iterator[list[Cell]]:
        """Train the points asked for until there are none, and yield each γ's sorted runs.

        Raises:
            OutOfTime: At the deadline.
        """
        columns: Columns = {gamma: [] for gamma in gammas}
        while points := next_points({g: sort_column(column) for g, column in columns.items()}):
            size = math.ceil(len(points) / math.ceil(len(points) / problem.stack_size))
            for first in range(0, len(points), size):
                stack = points[first : first + size]
                for point, score in zip(stack, self._scores(problem, stack), strict=True):
                    columns[point[0]].append(
                        Cell(problem.seed, *point, goal.regime(*score), *score)
                    )
        return map(sort_column, columns.values())

    def _scores(self, problem: Problem, points: list[Point]) -> list[Any]:
        """Each point's (loss, accuracy, peak), which are None if it diverged."""
        key = "gammascale/cells", 1, problem.initial.key, astuple(problem.recipe), points
        if (scores := self._cache.get(key)) is None:
            found = {}
            for snapshot in train_stack(problem, points, self._deadline):
                found |= snapshot.scores
            scores = [astuple(found[k]) if k in found else (None,) * 3 for k in range(len(points))]
            self._cache.put(key, scores)
        else:
            with parsing(str(self._folder), "Delete the folder, and start again."):
                scores = [_parse_score(*score) for _, score in zip(points, scores, strict=True)]
        self._done += len(points)
        if self._progress:
            self._progress(self._done, max(self._done, self.total))
        return scores


def _parse_score(loss: Any, accuracy: Any, peak: Any) -> tuple[float | None, ...]:
    """Check the types of a (loss, accuracy, peak) from the cache."""
    if loss is None:
        return None, None, None
    return float(loss), None if accuracy is None else float(accuracy), float(peak)
