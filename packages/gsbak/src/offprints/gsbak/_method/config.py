"""The settings of a search: the problem to solve, and the paper's constants."""

from dataclasses import dataclass
from typing import Literal

from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_int, check_positive

from .._math.goal import Scores
from .._math.gradient import Weights
from .limits import MOST_PROBES


@dataclass(frozen=True)
class Problem:
    """The arguments of `attack` that define a search. Their names are hashed into its key."""

    k: int
    targets: tuple[int, ...] | None
    labels: tuple[int, ...] | None
    scores: Scores
    reduction: int
    seed: int
    margin: float
    eight_bit: bool


@public
@dataclass(frozen=True, kw_only=True)
class Paper:
    """The paper's search with other constants, or an ablation of it. Pass it as `preset`.

    Lengths are in [0, 1] pixels: the authors' constants times ImageNet's standard deviation.

    Attributes:
        probes: $I_0$, the probes of a gradient estimate.
        growing: Whether round $n$ takes $I_0 \\sqrt{n + 1}$ probes.
        sigma: The scale of a probe.
        step: The length of a step towards the first boundary point. By default 1.36 at
            3 × 224 × 224, and in proportion to the root of the number of values.
        tolerance: The distance at which a bisection ends.
        rounds: The most rounds on the boundary. By default 130, or 150 with targets.
        weights: The probes' weights on the boundary.
        approach: Their weights before it.
        start: "noise" starts from random noise instead of climbing, which suits no targets.
    """

    probes: int = 30
    growing: bool = True
    sigma: float = 4.5e-5
    step: float | None = None
    tolerance: float = 2.3e-5
    rounds: int | None = None
    weights: Weights = "paper"
    approach: Literal["paper", "minimum", "margin", "count", "sum"] = "paper"
    start: Literal["climb", "noise"] = "climb"

    def __post_init__(self) -> None:
        check_int("probes", self.probes, below=MOST_PROBES + 1)
        check_positive(sigma=self.sigma, tolerance=self.tolerance)
        if self.step is not None:
            check_positive(step=self.step)
        if self.rounds is not None:
            check_int("rounds", self.rounds, least=0)
        for name in ("weights", "approach", "start"):
            check_choice(name, getattr(self, name), Paper.__annotations__[name])
