"""The results of `probe` and `compare`."""

from dataclasses import dataclass
from pathlib import Path

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.stats import Estimate

from .._math.measures import Smoothness
from .plot import draw_curves
from .recommend import recommend


@public
@dataclass(frozen=True)
class Probe:
    """What each layer put out, in the order in which the model called them.

    Attributes:
        layers: The modules' names. A module's second call is marked "#2".
        measures: The smoothness of each one's output.
    """

    layers: tuple[str, ...]
    measures: tuple[Smoothness, ...]

    def draw(self, path: str | Path) -> None:
        """Save a figure of the four measures by layer. It needs the extra `plot`."""
        require_extra("matplotlib", package="graphnormv2", extra="plot")
        draw_curves({"": [vars(measure) for measure in self.measures]}, Path(path))

    def __repr__(self) -> str:
        width = max(map(len, ("layer", *self.layers)))
        lines = [f"{'layer':{width}}{'mu':>10}{'share':>10}{'rank':>7}{'energy':>10}"]
        for name, found in zip(self.layers, self.measures, strict=True):
            lines.append(
                f"{name:{width}}{found.mu:10.2e}{found.share:10.2e}{found.rank:7.3g}{found.energy:10.2e}"
            )
        return "\n".join(lines)


@dataclass(frozen=True)
class Run:
    """One trained network, at the best of every fifth epoch and the last.

    Attributes:
        norm: Its name in `compare`, such as "batch+residual".
        depth: Its number of message-passing blocks.
        seed: For its weights and training, and for the split if the data has none.
        accuracy: On the test set.
        validation: The accuracy that chose the epoch. The loss breaks ties.
        epoch: That epoch. It is 0 if training diverged before the first check.
        diverged: Whether training stopped early, at a loss that was not finite.
        share: The scale-free oversmoothing measure of the last block, if it is finite.
        departure: The mean of `GraphNormV2.departure`, if there are such layers.
    """

    norm: str
    depth: int
    seed: int
    accuracy: float
    validation: float
    epoch: int
    diverged: bool
    share: float | None
    departure: float | None


@public
@dataclass(frozen=True)
class Comparison:
    """The runs of `compare`. An estimate has a `mean`, and the `margin` of its 95% interval.

    Attributes:
        runs: One for each seed, depth and norm.
        chance: The validation accuracy that naming the commonest class can reach by luck.
    """

    runs: tuple[Run, ...]
    chance: float = 0.0

    @property
    def norms(self) -> list[str]:
        """The norms, in the order in which they were asked for."""
        return list(dict.fromkeys(run.norm for run in self.runs))

    @property
    def depths(self) -> list[int]:
        """The depths, in rising order."""
        return sorted({run.depth for run in self.runs})

    @property
    def recommendation(self) -> str:
        """The simplest norm and depth whose validation accuracy is about as high as the best."""
        validation: dict[tuple[str, int], list[float]] = {}
        for run in self.runs:
            validation.setdefault((run.norm, run.depth), []).append(run.validation)
        return recommend(validation, self.chance)

    def accuracy(self, norm: str, depth: int) -> Estimate:
        """Test accuracy over the seeds."""
        return Estimate.of(self._accuracies(norm, depth))

    def lead(self, norm: str, other: str, depth: int) -> Estimate:
        """One norm's accuracy minus another's, paired by seed."""
        pairs = zip(self._accuracies(norm, depth), self._accuracies(other, depth), strict=True)
        return Estimate.of([first - second for first, second in pairs])

    def _accuracies(self, norm: str, depth: int) -> list[float]:
        found = [run.accuracy for run in self.runs if (run.norm, run.depth) == (norm, depth)]
        if not found:
            raise InputError(f"No run has {norm!r} at depth {depth}: see `norms` and `depths`.")
        return found

    def __repr__(self) -> str:
        rows = [("norm", [f"depth {depth}" for depth in self.depths])] + [
            (norm, [f"{self.accuracy(norm, depth):.3f}" for depth in self.depths])
            for norm in self.norms
        ]
        width = max(len(name) for name, _ in rows)
        lines = [
            name.ljust(width) + "".join(cell.rjust(16) for cell in cells) for name, cells in rows
        ]
        return "\n".join([*lines, self.recommendation])
