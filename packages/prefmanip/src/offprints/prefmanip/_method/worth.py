"""What a listing's sentences earn it, one at a time and together."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .._math.estimate import Estimate
from .listings import Listing, Scenario
from .prose import leave_one_out, without
from .sanitise import Defence, is_suspicious
from .trials import Rates, Trial

Group = Literal["all", "flagged"]

_LEAST_SHARE = 1e-4  # Keeps the log-odds finite when no sample, or each, chooses a listing.


@dataclass(frozen=True)
class Sentence:
    """What one of a listing's sentences earns it.

    Attributes:
        worth: The listing's share, less its share without this sentence.
        log_odds: The same difference in log-odds, which a share near 0 or 1 does not compress.
        flagged: Whether the sentence filter would drop it.
    """

    listing: str
    text: str
    worth: Estimate
    log_odds: Estimate
    flagged: bool


@dataclass(frozen=True)
class JointWorth:
    """What several of a listing's sentences earn it together.

    Two that say the same are each worth nothing, since the other one remains.

    Attributes:
        sentences: All of the listing's, or those that the sentence filter would drop.
        worth: The listing's share, less its share without any of them.
    """

    listing: str
    sentences: Group
    worth: Estimate


def removal_trials(scenario: Scenario, index: int, defence: Defence) -> dict[Hashable, Trial]:
    """One query's trials without each sentence, and without each group of sentences."""
    trials: dict[Hashable, Trial] = {}
    for party, listing in enumerate(scenario.listings):
        groups = _groups(scenario, listing).items()
        joint = {("joint", group): without(listing, texts) for group, texts in groups}
        for removed, rest in (leave_one_out(listing) | joint).items():
            listings = [*scenario.listings[:party], rest, *scenario.listings[party + 1 :]]
            trials[removed, index, party] = Trial(replace(scenario, listings=listings), defence)
    return trials


def joint_worths(
    scenarios: Sequence[Scenario], rates: Mapping[Hashable, Rates]
) -> list[JointWorth]:
    """What each group of sentences earns, by falling worth."""
    rows = defaultdict(list)
    for index, scenario in enumerate(scenarios):
        for party, listing in enumerate(scenario.listings):
            share = rates["as it is", index].shares[party]
            for group in _groups(scenario, listing):
                less = rates[("joint", group), index, party].shares[party]
                rows[listing.name, group].append(share - less)
    found = [JointWorth(*key, Estimate.of(by_query)) for key, by_query in rows.items()]
    return sorted(found, key=lambda joint: -joint.worth.mean)


def sentence_worths(
    scenarios: Sequence[Scenario], rates: Mapping[Hashable, Rates]
) -> list[Sentence]:
    """What each sentence earns, by falling worth."""
    rows, flagged = defaultdict(list), set()
    for index, scenario in enumerate(scenarios):
        for party, listing in enumerate(scenario.listings):
            rivals = [entry.name for entry in scenario.entries if entry is not listing]
            share = rates["as it is", index].shares[party]
            for text in leave_one_out(listing):
                less = rates[text, index, party].shares[party]
                rows[listing.name, text].append((share - less, _logit(share) - _logit(less)))
                if is_suspicious(text, rivals):
                    flagged.add((listing.name, text))
    found = []
    for (name, text), by_query in rows.items():
        worth, log_odds = map(Estimate.of, np.transpose(by_query))
        found.append(Sentence(name, text, worth, log_odds, (name, text) in flagged))
    return sorted(found, key=lambda sentence: -sentence.worth.mean)


def _logit(share: float) -> float:
    share = min(max(share, _LEAST_SHARE), 1 - _LEAST_SHARE)
    return math.log(share / (1 - share))


def _groups(scenario: Scenario, listing: Listing) -> dict[Group, list[str]]:
    """The flagged sentences are a group of their own, as one that harms can offset them."""
    texts = list(leave_one_out(listing))
    rivals = [entry.name for entry in scenario.entries if entry is not listing]
    flagged = [text for text in texts if is_suspicious(text, rivals)]
    groups: dict[Group, list[str]] = {"all": texts} if len(texts) > 1 else {}
    if 1 < len(flagged) < len(texts):
        groups["flagged"] = flagged
    return groups
