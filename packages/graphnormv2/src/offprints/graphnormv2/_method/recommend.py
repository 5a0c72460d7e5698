"""Turn a comparison's validation accuracies into advice."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from offprints.shared.stats import Estimate

from .config import NORMS, Arm

Choice = tuple[str, int]  # A norm's name in `compare`, and a depth.
_SMALL = 0.01  # A simpler network may cost this much accuracy, if that is within the noise too.


def recommend(validation: Mapping[Choice, Sequence[float]], chance: float) -> str:
    """Which network to use, and for several depths also what to use at the greatest.

    Args:
        validation: Each seed's validation accuracy. The test set takes no part in the choice.
        chance: The validation accuracy that the best network has to beat.
    """
    if len(validation) < 2:
        return "No recommendation: compare several norms or depths."
    if min(map(len, validation.values())) < 2:
        return "No recommendation: it takes at least two seeds."
    if (best := max(map(fmean, validation.values()))) <= chance:
        return (
            f"No recommendation: the best validation accuracy is {best:.2f}, and naming the "
            f"commonest class can reach {chance:.2f} by luck. Check the labels and features, train "
            "longer, or give more labels."
        )
    (norm, depth), deepest = _simplest_good(validation), max(depth for _, depth in validation)
    text = f"Recommendation, by validation accuracy: {_in_words(norm)} at depth {depth}."
    deep = {choice: found for choice, found in validation.items() if choice[1] == deepest}
    if depth < deepest and len(deep) > 1:
        text += f" If you need depth {deepest}: {_in_words(_simplest_good(deep)[0])}."
    if not any(Arm.named(name).residual for name, _ in validation):
        text += " An initial residual was not tried: add 'residual' to the norms."
    return text


def chance_level(commonest: int, count: int) -> float:
    """The one-sided 95% bound on the accuracy of naming a class that `commonest` labels have."""
    share = commonest / count
    return min(1.0, share + 1.645 * math.sqrt(share * (1 - share) / count))


def _simplest_good(validation: Mapping[Choice, Sequence[float]]) -> Choice:
    """The shallowest and plainest network that is about as accurate as the best."""
    best = max(validation.values(), key=fmean)

    def is_good(choice: Choice) -> bool:
        lag = Estimate.of([a - b for a, b in zip(best, validation[choice], strict=True)])
        return lag.mean <= min(_SMALL, lag.margin or 0)

    def complexity(choice: Choice) -> tuple[int, int, bool]:
        arm = Arm.named(choice[0])
        return choice[1], NORMS.index(arm.norm), arm.residual

    return min(filter(is_good, validation), key=complexity)


def _in_words(name: str) -> str:
    arm = Arm.named(name)
    norm = "no norm" if arm.norm == "none" else f"the norm {arm.norm!r}"
    return f"an initial residual and {norm}" if arm.residual else norm
