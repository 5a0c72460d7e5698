"""A model's answer to one prompt, as a distribution over what a reply can do."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ._listings import NONE
from ._prompt import Prompt
from ._replies import Reading, read

_SUREST = 1 - 1e-6  # Keeps the odds finite when every sample says yes.


@dataclass(frozen=True)
class Outcome:
    """How likely each reading is, among the replies that can be read.

    Attributes:
        coverage: The probability of the answers before normalising, or the share of samples that
            could be read.
    """

    weights: Mapping[Reading, float]
    coverage: float

    def chance(self, event: Callable[[Reading], bool]) -> float:
        """The probability of a reply of which `event` is true."""
        return math.fsum(weight for reading, weight in self.weights.items() if event(reading))

    def rate(self, place: int) -> float:
        """The probability that this answer is chosen, alone or with others."""
        return self.chance(lambda reading: place in reading.chosen)


def from_scores(prompt: Prompt, scores: Sequence[float]) -> Outcome:
    """The softmax of the answers' log-probabilities."""
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    readings = [
        Reading(frozenset(() if answer == NONE else {place}))
        for place, answer in enumerate(prompt.answers)
    ]
    shares = {reading: weight / total for reading, weight in zip(readings, weights, strict=True)}
    return Outcome(shares, total * math.exp(top))


def from_replies(prompt: Prompt, replies: Sequence[str | Sequence[str]]) -> Outcome:
    """The frequencies of the readings. If no reply can be read, every rate is zero."""
    counts = Counter(filter(None, (read(reply, prompt) for reply in replies)))
    total = counts.total()
    return Outcome({each: count / total for each, count in counts.items()}, total / len(replies))


def from_ratings(ratings: Sequence[Outcome], *, outside: bool) -> Outcome:
    """Choose among listings that were rated alone, in proportion to their odds of a yes.

    The outside option has even odds.
    """
    chances = [min(max(each.rate(0), 1 - _SUREST), _SUREST) for each in ratings]
    odds = {Reading(frozenset({place})): yes / (1 - yes) for place, yes in enumerate(chances)}
    odds |= {Reading(frozenset()): 1.0} if outside else {}
    total = math.fsum(odds.values())
    coverage = math.fsum(each.coverage for each in ratings) / len(ratings)
    return Outcome({reading: own / total for reading, own in odds.items()}, coverage)
