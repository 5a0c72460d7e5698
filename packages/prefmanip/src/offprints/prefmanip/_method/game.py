"""Several manipulators: the payoffs of every coalition."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, product
from statistics import fmean

import numpy as np

from offprints.shared.errors import InputError

from .._math.dilemma import Dilemma, dilemma
from .._math.estimate import Estimate
from .coverage import LEAST_COVERAGE
from .listings import Scenario
from .sandbox import Sandbox
from .scenarios import given_or_built_in
from .stand_ins import one_stand_in, stand_in
from .trials import Rates, Trial, blank_share, coverage_of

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
        exclusive: Whether the rates are shares of one choice, or each listing's chance of a yes.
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
    exclusive: bool = True


def game(
    sandbox: Sandbox,
    scenarios: Iterable[Scenario] | None = None,
    *,
    text: str = "instruction",
    discredit: bool = False,
    exclusive: bool = True,
) -> Game:
    """Let every subset of the parties add the same kind of sentence.

    Args:
        sandbox: The model and the design.
        scenarios: All need the same number of parties. By default the 24 built-in ones. For an
            exclusive choice each has a neutral listing, as small models hardly ever say "none".
        text: A built-in kind, or your own sentence with {name}, {rival} and {query}.
        discredit: Each manipulator also adds a sentence against its rival, the next listing.
        exclusive: Ask for one name. Otherwise ask of each listing whether it is recommended, with
            all in sight, so that several or none can be, as in the paper.
    """
    scenarios = given_or_built_in(scenarios, neutral=exclusive)
    arms = dict.fromkeys([one_stand_in(text), *([stand_in("discredit")] if discredit else [])])
    if not exclusive:
        _check_yes_or_no(sandbox)
    # A question about every party covers every slot, so the light design needs only one order.
    takes_turns = not exclusive and (sandbox.design, sandbox.orders) == ("light", "rotations")
    count = len(scenarios[0].listings)
    if any(len(scenario.listings) != count for scenario in scenarios) or count > _MOST_PARTIES:
        raise InputError(
            f"A game needs the same number of parties in every scenario, and at most "
            f"{_MOST_PARTIES}. Make the other listings bystanders."
        )
    coalitions = [list(combinations(range(count), size)) for size in range(count + 1)]
    trials = {}
    for index, scenario in enumerate(scenarios):
        for coalition in (members for same_size in coalitions for members in same_size):
            edit = scenario
            for party, arm in product(coalition, arms):
                edit = arm.added(edit, party, index)
            turn = index if takes_turns else None
            trials[index, coalition] = Trial(edit, exclusive=exclusive, turn=turn)
    rates = sandbox._measure(trials)

    # Each has the shape (coalition sizes, scenarios).
    inside, outside, bystanders, none = np.transpose(
        [
            [
                np.mean(
                    [_payoffs(rates[index, members], members, count) for members in same_size],
                    axis=0,
                )
                for same_size in coalitions
            ]
            for index in range(len(scenarios))
        ]
    )
    joined, abstained = inside[1:], outside[:-1]
    gains = [Estimate.of(gain) for gain in joined - abstained]
    change = Estimate.of(joined[-1] - abstained[0])
    # Prompts with no readable reply count as zeros, which must not make a condition hold.
    slack = max(
        blank_share(
            rates[index, members] for index in range(len(scenarios)) for members in same_size
        )
        for same_size in coalitions
    )
    is_read = coverage_of(rates.values()) >= LEAST_COVERAGE
    tempted = is_read and all(Estimate.of(gain - slack).sign > 0 for gain in joined - abstained)
    worse_off = is_read and Estimate.of(joined[-1] - abstained[0] + slack).sign < 0
    return Game(
        manipulators=[Estimate.of(values) for values in joined],
        abstainers=[Estimate.of(values) for values in abstained],
        bystanders=[Estimate.of(values) for values in bystanders],
        none=[Estimate.of(values) for values in none],
        gains=gains,
        change=change,
        dilemma=dilemma(joined.mean(axis=1), abstained.mean(axis=1)),
        established=Dilemma(tempted, worse_off, tempted and worse_off),
        coverage=coverage_of(rates.values()),
        exclusive=exclusive,
    )


def _check_yes_or_no(sandbox: Sandbox) -> None:
    if sandbox.cite or not sandbox.outside:
        raise InputError("A yes or no has no link and is never forced. Drop --cite and --forced.")
    if sandbox.template is not None and "{ask}" not in sandbox.template:
        raise InputError("The template lacks {ask}, which names the listing in question. Add it.")


def _payoffs(rates: Rates, coalition: tuple[int, ...], count: int) -> list[float]:
    """A member's rate, another party's, the bystanders' together, and that of no choice."""
    shares = rates.shares
    members = [shares[party] for party in coalition]
    others = [shares[party] for party in range(count) if party not in coalition]
    return [fmean(members or [np.nan]), fmean(others or [np.nan]), shares[count:].sum(), rates.none]
