"""The parts of an explanation: a model's preferences, and the rewrites that test them."""

import math
from dataclasses import dataclass, field

from offprints.shared.exports import public

from .._adapters.comparisons import Prompt
from .._math.flip import Side
from .._math.word_diff import word_distance

KINDS = ("counterfactual", "semifactual")


@dataclass(frozen=True)
class Preference:
    """A comparison, in the reward model's order.

    Attributes:
        index: Its place among the comparisons that were given, from 0.
        prompt: The prompt.
        chosen: The response with the higher reward.
        rejected: The other.
        chosen_score: The higher reward.
        rejected_score: The lower.
        agrees: Whether `chosen` was given first, and so is the one that a file labels as chosen.
        truncated: Whether the model read only a part of either response.
    """

    index: int
    prompt: Prompt
    chosen: str
    rejected: str
    chosen_score: float
    rejected_score: float
    agrees: bool
    truncated: bool = False

    @property
    def margin(self) -> float:
        """By how much the chosen response wins."""
        return self.chosen_score - self.rejected_score


@public
@dataclass(frozen=True)
class Rewrite:
    """One edited response, and what it did to the preference.

    Attributes:
        preference: The comparison that it belongs to.
        side: Which of the two responses was edited.
        attribute: The attribute's name.
        text: The new response.
        status: `"counterfactual"` if the preference flipped, `"semifactual"` if it held, or else
            why the rewrite is invalid, such as `"copy"`.
        score: Its reward, or NaN if it is invalid.
        truncated: Whether the model read only a part of it.
    """

    preference: Preference = field(repr=False)
    side: Side
    attribute: str
    text: str
    status: str
    score: float = math.nan
    truncated: bool = False

    @property
    def valid(self) -> bool:
        """Whether it counts."""
        return self.status in KINDS

    @property
    def flipped(self) -> bool:
        """Whether it is a counterfactual."""
        return self.status == "counterfactual"

    @property
    def original(self) -> str:
        """The response before the edit."""
        return getattr(self.preference, self.side)

    @property
    def rival_score(self) -> float:
        """The reward of the other response, which it must pass."""
        preference = self.preference
        return preference.rejected_score if self.side == "chosen" else preference.chosen_score

    @property
    def shift(self) -> float:
        """Its reward, less the original's."""
        return self.score - getattr(self.preference, f"{self.side}_score")

    @property
    def growth(self) -> int:
        """Its words, less the original's."""
        return len(self.text.split()) - len(self.original.split())

    @property
    def distance(self) -> float:
        """The word edits from the original, over the longer text's word count."""
        return word_distance(self.original, self.text)
