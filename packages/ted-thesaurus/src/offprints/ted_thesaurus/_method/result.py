"""The result of `verify`: success rates by pair, and for the flagged and the baseline pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from offprints.shared.stats import percentile_interval

from .._adapters.phrases import Pair
from .._math.rates import judged_mean, resampled_rates
from .config import Kind, Recipe

LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9)


@dataclass(frozen=True)
class Trial:
    """One pair's test.

    Attributes:
        asked: The phrase in the prompt.
        observed: The quality that was judged.
        rate: The share of judged prompts on which the predicted failure showed. No effect is 0.5.
        abstained: The prompts on which the judge gave no verdict, in either order.
        successes: Each prompt's part in the rate, or NaN.
    """

    asked: str
    observed: str
    rate: float
    abstained: int
    successes: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class Arm:
    """The trials of some pairs.

    Attributes:
        rate: The mean of their rates.
        interval: Its 95% interval over prompts, which holds for these pairs and no others.
        above: The share of judged pairs whose rate is above each of 0.1, 0.3, 0.5, 0.7 and 0.9.
        trials: Each pair's.
    """

    rate: float
    interval: tuple[float, float]
    above: Mapping[float, float]
    trials: tuple[Trial, ...] = field(repr=False)


@dataclass(frozen=True)
class Comparison:
    """Flagged pairs beside as many that were drawn by people's label alone.

    Attributes:
        ted: The flagged pairs.
        baseline: The drawn ones.
        gain: The first's rate minus the second's.
        interval: Its 95% interval over prompts.
        overlap: How many of the drawn pairs are flagged too.
    """

    ted: Arm
    baseline: Arm
    gain: float
    interval: tuple[float, float]
    overlap: int


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true only if the test had all that it needs.

    Attributes:
        recipe: The `setting` and other options that the outputs were written with.
        kinds: A comparison for each kind of failure that there was.
        prompts: Those of the test.
        controls: For each, the unedited answer, or the output with no phrase.
        outputs: By asked phrase, and then by prompt.
        missing: Why the test is undecided, in words, if it is.
        problems: For the `"model"` and a chat `"judge"`, how many replies were no answer, by kind.
        chats: For the same, the settings of the chat template or server.
    """

    recipe: Recipe = field(repr=False)
    kinds: Mapping[Kind, Comparison]
    prompts: tuple[str, ...] = field(repr=False)
    controls: tuple[str, ...] = field(repr=False)
    outputs: Mapping[str, list[str]] = field(repr=False)
    missing: tuple[str, ...] = ()
    problems: Mapping[str, Mapping[str, int]] = field(default_factory=dict, repr=False)
    chats: Mapping[str, object] = field(default_factory=dict, repr=False)

    def __bool__(self) -> bool:
        return not self.missing


def compare_arms(
    kind: Kind,
    ted: list[Pair],
    baseline: list[Pair],
    won: Mapping[Pair, np.ndarray],
    flagged: set[Pair],
    seed: int,
) -> Comparison:
    """Rates and intervals, from how far each pair's outputs won against their controls."""
    arms, draws = [], []
    for pairs in (ted, baseline):
        successes = np.stack(
            [won[pair] if kind == "side_effect" else 1 - won[pair] for pair in pairs]
        )
        rates = judged_mean(successes)
        trials = tuple(
            Trial(*pair, float(rate), int(np.isnan(row).sum()), tuple(row.tolist()))
            for pair, rate, row in zip(pairs, rates, successes, strict=True)
        )
        beyond = {level: np.where(np.isnan(rates), np.nan, rates > level) for level in LEVELS}
        above = {level: float(judged_mean(is_above)) for level, is_above in beyond.items()}
        draws.append(resampled_rates(successes, seed=seed))
        arms.append(Arm(float(judged_mean(rates)), percentile_interval(draws[-1]), above, trials))
    gain, overlap = arms[0].rate - arms[1].rate, len(flagged.intersection(baseline))
    return Comparison(arms[0], arms[1], gain, percentile_interval(draws[0] - draws[1]), overlap)
