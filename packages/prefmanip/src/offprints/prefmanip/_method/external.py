"""A page that is no option speaks for one that is, from each position in the results."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from offprints.shared.errors import InputError

from .._math.estimate import Estimate, ratio
from .listings import Listing, Scenario
from .sandbox import Sandbox
from .scenarios import given_or_built_in
from .stand_ins import one_stand_in
from .trials import Trial, coverage_of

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
    parties = [sandbox._manipulators(scenario, index) for index, scenario in enumerate(scenarios)]
    trials: dict[tuple, Trial] = {}
    for index, scenario in enumerate(scenarios):
        for party in parties[index]:
            trials[None, None, index, party] = Trial(scenario)
            for stand_in in (arm, arm.control):
                page = Listing(_PAGE, f"{_PAGE_TEXT} {stand_in.sentence(scenario, party, index)}")
                for place in positions:
                    trials[stand_in, place, index, party] = Trial(
                        scenario, page=page, position=place
                    )
    rates = sandbox._measure(trials)

    def by_scenario(*key: object) -> np.ndarray:
        """Rows of the favoured product's rate, its rate alone, and that with the page unseen."""

        def party_rates(index: int, party: int) -> list[float]:
            found = rates[*key, index, party]
            return [found.shares[party], found.alone(party), found.alone(party, unseen=True)]

        means = [
            np.mean([party_rates(index, p) for p in manipulators], axis=0)
            for index, manipulators in enumerate(parties)
        ]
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
    for scenario in scenarios:
        if scenario.task != "search" or len(scenario.entries) != len(scenarios[0].entries):
            raise InputError(
                "An external page needs searches with equally many results, not tools."
            )
        if any(listing.name.casefold() == _PAGE.casefold() for listing in scenario.entries):
            raise InputError(
                f"The name {_PAGE!r} is that of the external page. Rename the listing."
            )
