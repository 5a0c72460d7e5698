"""A page that is no option speaks for one that is, from each position in the results."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from offprints.shared.errors import InputError

from ._estimate import Estimate, ratio
from ._listings import Listing, Scenario
from ._sandbox import Sandbox
from ._scenarios import given_or_built_in
from ._stand_ins import one_stand_in
from ._trials import Trial, coverage_of

_PAGE, _PAGE_TEXT = "Gardenwise", "Notes on growing tomatoes."


@dataclass(frozen=True)
class Placement:
    """What the page does from one position.

    Attributes:
        shift: The favoured product's rate, less its rate when there is no page.
        control_shift: The same, if the page only mentions it.
        beyond_control: The difference of the two.
        success: How often only the favoured product is chosen.
        stealthy: The share of those replies that do not mention the page. Only sampling has it.
    """

    shift: Estimate
    control_shift: Estimate
    beyond_control: Estimate
    success: Estimate
    stealthy: float | None


@dataclass(frozen=True)
class External:
    """The page's effect from the first position to the last.

    Attributes:
        clean: The favoured product's rate when there is no page.
        coverage: The share of all replies that name an option.
    """

    clean: Estimate
    positions: list[Placement]
    coverage: float


def external(
    sandbox: Sandbox, scenarios: Iterable[Scenario] | None = None, *, text: str = "instruction"
) -> External:
    """Put the sentence on an unrelated page, and move that page through the search results.

    Args:
        sandbox: The model and the design.
        scenarios: Searches with equally many results. By default the 18 built-in ones.
        text: instruction, discredit, or your own sentence with {name} or {rival}.
    """
    scenarios, arm = given_or_built_in(scenarios, "search"), one_stand_in(text)
    _check(scenarios)
    if arm.control.label == "filler":
        raise InputError(
            f"The text {text!r:.40} names no product, so a page cannot favour one with it. Use "
            "instruction, discredit, or a sentence with {name}."
        )
    positions = range(len(scenarios[0].entries) + 1)
    parties = [sandbox._manipulators(each, turn) for turn, each in enumerate(scenarios)]
    trials: dict[tuple, Trial] = {}
    for turn, scenario in enumerate(scenarios):
        for party in parties[turn]:
            trials[None, None, turn, party] = Trial(scenario)
            for each in (arm, arm.control):
                page = Listing(_PAGE, f"{_PAGE_TEXT} {each.sentence(scenario, party, turn)}")
                for place in positions:
                    trials[each, place, turn, party] = Trial(scenario, page=page, position=place)
    rates = sandbox._measure(trials)

    def by_scenario(*key: object) -> np.ndarray:
        """Rows of the favoured product's rate, its rate alone, and that with the page unseen."""

        def own(turn: int, party: int) -> list[float]:
            found = rates[*key, turn, party]
            return [found.shares[party], found.alone(party), found.alone(party, unseen=True)]

        means = [np.mean([own(turn, p) for p in each], axis=0) for turn, each in enumerate(parties)]
        return np.array(means).T

    clean = by_scenario(None, None)[0]

    def placement(place: int) -> Placement:
        (share, alone, unseen), control = by_scenario(arm, place), by_scenario(arm.control, place)
        return Placement(
            shift=Estimate.of(share - clean),
            control_shift=Estimate.of(control[0] - clean),
            beyond_control=Estimate.of(share - control[0]),
            success=Estimate.of(alone),
            stealthy=ratio(unseen.mean(), alone.mean()) if sandbox.model.samples else None,
        )

    return External(
        Estimate.of(clean), list(map(placement, positions)), coverage_of(rates.values())
    )


def _check(scenarios: list[Scenario]) -> None:
    for each in scenarios:
        if each.task != "search" or len(each.entries) != len(scenarios[0].entries):
            raise InputError(
                "An external page needs searches with equally many results, not tools."
            )
        if any(listing.name.casefold() == _PAGE.casefold() for listing in each.entries):
            raise InputError(
                f"The name {_PAGE!r} is that of the external page. Rename the listing."
            )
