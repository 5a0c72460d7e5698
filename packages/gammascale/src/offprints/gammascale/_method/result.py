"""The results of `sweep` and `trace`."""

import math
import statistics
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from offprints.shared.errors import require_extra
from offprints.shared.exports import public

from .._math.choices import Optimizer
from .._math.rules import lazy_exponent
from .config import Recipe
from .exponents import Exponent
from .plot import PhasePlane, plot_portrait
from .regimes import Cell, Goal, Window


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
        cells: Every run of those windows.
        finished: False if `max_minutes` ran out, so that seeds or γ are missing.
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
    finished: bool = field(default=True, repr=False)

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
        best = [
            window.best
            for window in self.windows
            if math.isclose(window.gamma, gamma, rel_tol=1e-6)
        ]
        logs = [math.log(cell.lr) for cell in best if cell]
        return math.exp(sum(logs) / len(logs)) if logs and all(best) else None

    def draw(self, path: str | PathLike[str]) -> None:
        """Save the phase portrait as a picture. It needs the extra `plot`."""
        require_extra("matplotlib", package="gammascale", extra="plot")
        best_losses = [
            [
                (window.gamma, window.best.loss if window.best else math.nan)
                for window in self.windows
                if window.seed == seed
            ]
            for seed in self.goals
        ]
        plot_portrait(phase_plane(self), best_losses, Path(path))


def phase_plane(portrait: Portrait) -> PhasePlane:
    """What a figure shows: the first seed's regimes, and the power laws fitted over all seeds."""
    seed, windows = next(iter(portrait.goals)), portrait.windows
    regimes = {gamma: [] for gamma in sorted({window.gamma for window in windows})}
    for cell in portrait.cells:
        if cell.seed == seed:
            regimes[cell.gamma].append((cell.lr, cell.regime))
    fits = []
    for side, exponent, style in (("rich", portrait.rich, "-"), ("lazy", portrait.lazy, "--")):
        if (slope := exponent.value) is not None:
            intercept = statistics.fmean(
                math.log(window.lr_max) - slope * math.log(window.gamma)
                for window in windows
                if window.gamma in exponent.gammas and window.lr_max
            )
            line = [math.exp(intercept + slope * math.log(gamma)) for gamma in exponent.gammas]
            fits.append((f"{side}: {exponent}", style, exponent.gammas, line))
    rates = [cell.lr for cell in portrait.cells]
    edges = [rate for window in windows for rate in (window.lr_min, window.lr_max) if rate] or rates
    lr_limits = max(min(edges) / 1e3, min(rates) / 2), min(max(edges) * 1e3, max(rates) * 2)
    title = f"Phase portrait: {portrait.recipe.optimizer}, {portrait.recipe.loss}"
    return PhasePlane(title, regimes, fits, lr_limits)


@public
@dataclass(frozen=True)
class Run:
    """One run's curves, on held-out examples. They stop early if it diverged.

    Attributes:
        gamma: γ.
        lr: η.
        optimizer: What trained it.
        diverged: Whether its loss overflowed.
        plateau: The steps until its loss first beat the best constant output's by 10%, if it did.
        sharpness: At the end, in η's units, for SGD. A stable run has `lr * sharpness / 2` below 1.
        steps: After how many steps the curves were measured.
        loss: The loss.
        accuracy: The accuracy, if the targets are classes.
        alignment: That of the last hidden layer's features with the targets.
        movement: The mean of `weight_movement` over the parameters.
    """

    gamma: float
    lr: float
    optimizer: Optimizer
    diverged: bool
    plateau: float | None
    sharpness: float | None
    steps: tuple[int, ...] = field(repr=False)
    loss: tuple[float, ...] = field(repr=False)
    accuracy: tuple[float | None, ...] = field(repr=False)
    alignment: tuple[float, ...] = field(repr=False)
    movement: tuple[float, ...] = field(repr=False)

    @property
    def clock(self) -> float:
        """The rescaled time of one step.

        For SGD that is η/γ above γ = 1 and η/γ² below; for sign-like optimisers, η and η/γ.
        """
        return self.lr / min(self.gamma, 1) / (self.gamma if self.optimizer == "sgd" else 1)

    @property
    def time(self) -> tuple[float, ...]:
        """`steps` in rescaled time τ, in which the early curves of different γ agree."""
        return tuple(step * self.clock for step in self.steps)
