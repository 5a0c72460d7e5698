"""The result of a sweep."""

import math
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from offprints.shared.errors import require_extra
from offprints.shared.exports import public

from ._exponents import Exponent
from ._options import Recipe
from ._regimes import Cell, Goal, Window
from ._rules import lazy_exponent


@public
@dataclass(frozen=True)
class Portrait:
    """The γ-η plane of one model, loss and optimiser.

    Attributes:
        lazy: The exponent of the largest rate that trains, at small γ.
        rich: The same at large γ.
        lazy_floor: The exponent of the smallest rate that trains, at small γ.
        rich_floor: The same at large γ.
        recipe: How the runs were trained.
        passes: How often a run saw each example. Above 1, training was not strictly online.
        engine: How the cells were stacked: "by hand", "vmap" or, failing that, "loop".
        goals: What counted as trained, for each seed.
        windows: The rates that train, for each seed and γ.
        cells: Every run, of the grid and of the bisection.
    """

    lazy: Exponent
    rich: Exponent
    lazy_floor: Exponent = field(repr=False)
    rich_floor: Exponent = field(repr=False)
    recipe: Recipe = field(repr=False)
    passes: float = field(repr=False)
    engine: str = field(repr=False)
    goals: dict[int, Goal] = field(repr=False)
    windows: tuple[Window, ...] = field(repr=False)
    cells: tuple[Cell, ...] = field(repr=False)

    @property
    def depth(self) -> float | None:
        """The effective depth, for `scale_lr`: 2 over the rich exponent, or 1 over it if sign-like.

        It is at least 1, and None unless that exponent was fitted with an interval above 0.
        """
        slope = self.rich.value
        if slope is None or slope <= (self.rich.margin or 0):
            return None
        return max(1.0, lazy_exponent(self.recipe.optimizer) / slope)

    @property
    def depth_interval(self) -> tuple[float, float] | None:
        """The depths at the two ends of the exponent's 95% interval."""
        slope, margin = self.rich.value, self.rich.margin
        if slope is None or margin is None or self.depth is None:
            return None
        power = lazy_exponent(self.recipe.optimizer)
        return max(1.0, power / (slope + margin)), max(1.0, power / (slope - margin))

    def best_lr(self, gamma: float) -> float | None:
        """The rate of the lowest held-out loss at a swept γ: the geometric mean over the seeds.

        None unless every seed trained there.
        """
        best = [own.best for own in self.windows if math.isclose(own.gamma, gamma, rel_tol=1e-6)]
        logs = [math.log(cell.lr) for cell in best if cell]
        return math.exp(sum(logs) / len(logs)) if logs and all(best) else None

    def draw(self, path: str | PathLike[str]) -> None:
        """Save the phase portrait as a picture. It needs the extra `plot`."""
        require_extra("matplotlib", package="gammascale", extra="plot")
        from ._plot import save_portrait

        save_portrait(self, Path(path))
