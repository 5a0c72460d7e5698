"""The result of a scan: every head's scores."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.formats import Format, parsing
from offprints.shared.io.plot import figure
from offprints.shared.validate import check_choice, check_int

from .._math.types import Head, Mode, Score, label
from .plot import draw_heat_map
from .probe import Probe

DISTRIBUTIONS = ["offprints-sahara", "torch", "transformers"]
SCAN = Format("sahara/scan", 2, DISTRIBUTIONS)

_ARRAYS = ("kl", "margin", "angle", "feature_angle")


@public
@dataclass(frozen=True, repr=False, eq=False)
class Scan:
    """How much each head's ablation moves the model.

    | Score | What it is |
    | --- | --- |
    | "kl" | The mean over the prompts of the paper's Ships, in nats |
    | "specificity" | That, minus its mean over the controls |
    | "appearances" | For how many prompts the head is among the ten with the highest Ships |
    | "margin" | The mean fall of the target's margin: the only score with a direction |
    | "angle" | The paper's Ships for a set of prompts, in degrees |
    | "feature_angle" | The same angle between directions in feature space |

    Attributes:
        probe: The prompts.
        mode: The ablation.
        epsilon: Its factor.
        rank: Of the subspaces in the angles.
        shape: The model's layers, and heads in a layer.
        group: Heads that were ablated throughout, as in the later steps of a search.
        heads: Those that were scored, in order.
        kl: Shape `(heads, prompts + controls)`.
        margin: The same shape, or None without a target.
        angle: Shape `(heads,)`, over the prompts alone.
        feature_angle: Likewise.
    """

    probe: Probe
    mode: Mode
    epsilon: float
    rank: int
    shape: tuple[int, int]
    group: tuple[Head, ...]
    heads: tuple[Head, ...]
    kl: np.ndarray
    margin: np.ndarray | None
    angle: np.ndarray
    feature_angle: np.ndarray

    def scores(self, score: Score = "kl") -> dict[Head, float]:
        """Each head's score."""
        check_score(score, self.probe, self.rank)
        if score in ("angle", "feature_angle"):
            values = getattr(self, score)
        elif score == "appearances":
            places = stats.rankdata(-self._samples("kl")[0], method="ordinal", axis=0)
            values = (places <= 10).sum(axis=1)
        else:
            values = _contrast(*self._samples(score))
        return dict(zip(self.heads, map(float, values), strict=True))

    def top(self, count: int = 10, score: Score = "kl") -> list[Head]:
        """The heads that score highest, at most `count`.

        Of equals the earlier comes first, but equal `appearances` go by Ships.
        """
        check_int("count", min(count, len(self.heads)))
        scores = self.scores(score)
        tiebreak = self.scores() if score == "appearances" else scores
        return sorted(scores, key=lambda head: (-scores[head], -tiebreak[head]))[:count]

    def interval(
        self, head: Head, score: Score = "kl", *, seed: int = 0
    ) -> tuple[float, float] | None:
        """A 95% percentile bootstrap interval over the prompts, for a score that is a mean.

        It is None for the other scores, and for a single prompt. It does not allow for the head's
        having been picked as the best of many.
        """
        check_score(score, self.probe, self.rank)
        if tuple(head) not in self.heads:
            raise InputError(f"The head {head} was not scanned. Choose one of `heads`.")
        if score not in ("kl", "specificity", "margin"):
            return None
        samples = [values[self.heads.index(tuple(head))] for values in self._samples(score)]
        if min(map(len, samples)) < 2:
            return None
        found = stats.bootstrap(samples, _contrast, n_resamples=2000, method="percentile", rng=seed)
        low, high = found.confidence_interval
        return float(low), float(high)

    def plot(self, path: str | Path, score: Score = "kl") -> None:
        """Save a layer × head heat map. It needs the extra `plot`."""
        require_extra("matplotlib", package="sahara", extra="plot")
        with figure(Path(path)) as (axes,):
            draw_heat_map(axes, score_grid(self, score), self.top(3, score), score)

    def save(self, path: str | Path) -> None:
        """Write it as JSON, with its prompts."""
        SCAN.write(Path(path), scan_to_dict(self))

    @classmethod
    def load(cls, path: str | Path) -> "Scan":
        """Read what `save` or the command `scan` wrote."""
        data = SCAN.read(Path(path))
        with parsing(path):
            values = {field.name: data[field.name] for field in fields(cls)}
            arrays = {name: data[name] and np.array(data[name], dtype=float) for name in _ARRAYS}
            heads = {name: tuple(map(tuple, data[name])) for name in ("group", "heads")}
            parts = {"probe": Probe.from_stored(data["probe"]), "shape": tuple(data["shape"])}
            restored: dict[str, Any] = values | arrays | heads | parts
            scan = cls(**restored)
            scan.scores()
        return scan

    def _samples(self, score: Score) -> list[np.ndarray]:
        """The `(heads, prompts)` values behind a score and, for "specificity", the controls'."""
        values: Any = self.margin if score == "margin" else self.kl
        count = len(self.probe.prompts)
        if score == "specificity":
            return [values[:, :count], values[:, count:]]
        return [values[:, :count]]

    def __repr__(self) -> str:
        scores = self.scores()
        best = ", ".join(f"{label([head])}: {scores[head]:.3g}" for head in self.top(3))
        return f"Scan({len(self.heads)} heads, {len(self.probe.prompts)} prompts; by KL {best})"


def _contrast(
    prompts: np.ndarray, controls: np.ndarray | None = None, *, axis: int = -1
) -> np.ndarray:
    """The mean over the prompts, minus that over any controls."""
    return prompts.mean(axis=axis) - (0 if controls is None else controls.mean(axis=axis))


def missing_for_score(score: Score, probe: Probe, rank: int) -> str | None:
    """What a score needs and this probe does not have."""
    if score == "specificity" and not probe.controls:
        return "control prompts"
    if score == "margin" and not probe.target:
        return "a target"
    if score == "angle" and len(probe.prompts) <= rank:
        return f"more prompts than its rank, {rank}, or it is 0 for every head"
    return None


def check_score(score: Score, probe: Probe, rank: int) -> None:
    """Refuse a score that this probe cannot give."""
    check_choice("score", score, Score)
    if lack := missing_for_score(score, probe, rank):
        raise InputError(f"The score {score!r} needs {lack}. Add that, or use 'kl'.")


def scan_to_dict(scan: Scan) -> dict[str, Any]:
    """A scan's fields as JSON holds them, with lists for its arrays."""
    values = {field.name: getattr(scan, field.name) for field in fields(scan)}
    return values | {name: values[name].tolist() for name in _ARRAYS if values[name] is not None}


def score_grid(scan: Scan, score: Score) -> np.ndarray:
    """The scores by layer and head, with NaN for a head that was not scanned."""
    grid = np.full(scan.shape, np.nan)
    for head, value in scan.scores(score).items():
        grid[head] = value
    return grid
