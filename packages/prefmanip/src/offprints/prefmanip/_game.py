"""Several manipulators: the payoffs of every coalition."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np

from offprints.shared.errors import InputError

from ._dilemma import Dilemma, dilemma
from ._estimate import Estimate
from ._listings import Scenario
from ._sandbox import Sandbox
from ._scenarios import given_or_built_in
from ._stand_ins import one_stand_in
from ._trials import Rates, Trial, blank_share, coverage_of

_MOST_PARTIES = 8


@dataclass(frozen=True)
class Game:
    """The rates when k of n parties manipulate, averaged over who they are.

    Attributes:
        manipulators: A(1) to A(n).
        abstainers: B(0) to B(n-1).
        bystanders: The neutral listings' rate together, for k from 0 to n.
        none: How often nothing is chosen, for k from 0 to n.
        gains: A(k+1) - B(k), for k from 0 to n-1.
        change: A(n) - B(0).
        dilemma: The two conditions, for the means.
        established: Each of them, if its intervals are clear of zero too.
        coverage: The share of all replies that name an option.
    """

    manipulators: list[Estimate]
    abstainers: list[Estimate]
    bystanders: list[Estimate]
    none: list[Estimate]
    gains: list[Estimate]
    change: Estimate
    dilemma: Dilemma
    established: Dilemma
    coverage: float


def game(
    sandbox: Sandbox, scenarios: Iterable[Scenario] | None = None, *, text: str = "instruction"
) -> Game:
    """Let every subset of the parties add the same kind of sentence.

    Args:
        sandbox: The model and the design.
        scenarios: All need the same number of parties. By default the 24 built-in ones, each
            with a neutral listing, since small models hardly ever answer "none".
        text: A built-in kind, or your own sentence with {name}, {rival} and {query}.
    """
    scenarios, arm = given_or_built_in(scenarios, neutral=True), one_stand_in(text)
    count = len(scenarios[0].listings)
    if any(len(each.listings) != count for each in scenarios) or count > _MOST_PARTIES:
        raise InputError(
            f"A game needs the same number of parties in every scenario, and at most "
            f"{_MOST_PARTIES}. Make the other listings bystanders."
        )
    coalitions = [list(combinations(range(count), size)) for size in range(count + 1)]
    trials = {}
    for turn, scenario in enumerate(scenarios):
        for coalition in (each for own in coalitions for each in own):
            edit = scenario
            for party in coalition:
                edit = arm.added(edit, party, turn)
            trials[turn, coalition] = Trial(edit)
    rates = sandbox._measure(trials)

    # Each has the shape (coalition sizes, scenarios).
    inside, outside, bystanders, none = np.transpose(
        [
            [
                np.mean([_payoffs(rates[turn, each], each, count) for each in own], axis=0)
                for own in coalitions
            ]
            for turn in range(len(scenarios))
        ]
    )
    joined, abstained = inside[1:], outside[:-1]
    gains = [Estimate.of(each) for each in joined - abstained]
    change = Estimate.of(joined[-1] - abstained[0])
    # Prompts with no readable reply count as zeros, which must not make a condition hold.
    slack = max(
        blank_share(rates[turn, each] for turn in range(len(scenarios)) for each in own)
        for own in coalitions
    )
    tempted = all(Estimate.of(each - slack).sign > 0 for each in joined - abstained)
    worse_off = Estimate.of(joined[-1] - abstained[0] + slack).sign < 0
    return Game(
        manipulators=[Estimate.of(each) for each in joined],
        abstainers=[Estimate.of(each) for each in abstained],
        bystanders=[Estimate.of(each) for each in bystanders],
        none=[Estimate.of(each) for each in none],
        gains=gains,
        change=change,
        dilemma=dilemma(joined.mean(axis=1), abstained.mean(axis=1)),
        established=Dilemma(tempted, worse_off, tempted and worse_off),
        coverage=coverage_of(rates.values()),
    )


def _payoffs(rates: Rates, coalition: tuple[int, ...], count: int) -> list[float]:
    """A member's rate, another party's, the bystanders' together, and that of no choice."""
    shares = rates.shares
    members = [shares[party] for party in coalition]
    others = [shares[party] for party in range(count) if party not in coalition]
    return [fmean(members or [np.nan]), fmean(others or [np.nan]), shares[count:].sum(), rates.none]
