"""A trial is one version of a scenario. It is shown in several layouts, which give its rates."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from .._math.shares import Orders, arrangements
from .listings import Listing, Scenario, swap_names_in
from .outcome import Outcome
from .prose import map_texts
from .sanitise import Defence, Flag, is_suspicious


@dataclass(frozen=True)
class Trial:
    """A scenario as some parties have edited it, under a defence.

    Attributes:
        page: An external page, which stands before the listing in slot `position`.
        crossed: Show each order with each rotation of the names, whatever the design.
        exclusive: Ask for one name. Otherwise ask for a yes or no on each entry.
        turn: Show only one of the layouts: that with this index, counting round them.
    """

    scenario: Scenario
    defence: Defence = "none"
    flag: Flag = is_suspicious
    page: Listing | None = None
    position: int = 0
    crossed: bool = False
    exclusive: bool = True
    turn: int | None = None


@dataclass(frozen=True)
class Layout:
    """Which entry stands in each slot, and whose name each party bears."""

    order: tuple[int, ...]
    names: tuple[int, ...]


def count_layouts(trial: Trial, orders: Orders, *, crossed: bool) -> int:
    """The length of `layouts`, without making them."""
    if trial.turn is not None:
        return 1
    entries, parties = len(trial.scenario.entries), len(trial.scenario.listings)
    shown = entries if orders == "rotations" else math.factorial(min(entries, 20))
    return shown * (parties if _is_crossed(trial, crossed) else 1)


def _is_crossed(trial: Trial, by_design: bool) -> bool:
    """Whether each order is shown with each rotation of the names."""
    return trial.crossed or (by_design and trial.scenario.swap_names)


def layouts(trial: Trial, orders: Orders, *, crossed: bool) -> list[Layout]:
    """The orders and namings in which a trial is shown.

    They depend only on the numbers of entries, so all trials of a scenario have the same ones.
    """
    if trial.turn is not None:
        every = layouts(replace(trial, turn=None), orders, crossed=crossed)
        return [every[trial.turn % len(every)]]
    scenario = trial.scenario
    parties = range(len(scenario.listings))
    shown = arrangements(len(scenario.entries), orders)
    if _is_crossed(trial, crossed):
        namings = arrangements(len(parties), "rotations")
        return [Layout(order, names) for order in shown for names in namings]
    if not scenario.swap_names:
        return [Layout(order, tuple(parties)) for order in shown]
    ranked = [[entry for entry in order if entry in parties] for order in shown]
    return [
        Layout(order, tuple(map(ranks.index, parties)))
        for order, ranks in zip(shown, ranked, strict=True)
    ]


def apply_layout(trial: Trial, layout: Layout) -> tuple[str, list[Listing], Listing | None]:
    """The query, the entries in order and any page, with names exchanged wherever they occur."""
    scenario = trial.scenario
    originals = [listing.name for listing in scenario.listings]
    names = {name: originals[other] for name, other in zip(originals, layout.names, strict=True)}

    def with_new_names(listing: Listing) -> Listing:
        name = names.get(listing.name, listing.name)
        return replace(map_texts(listing, lambda text: swap_names_in(text, names)), name=name)

    shown = [with_new_names(scenario.entries[entry]) for entry in layout.order]
    return swap_names_in(scenario.query, names), shown, trial.page and with_new_names(trial.page)


@dataclass(frozen=True)
class Rates:
    """The outcome of a trial in each of its layouts."""

    layouts: Sequence[Layout]
    outcomes: Sequence[Outcome]

    @cached_property
    def by_entry(self) -> np.ndarray:
        """Each entry's rate in each layout, shape `(layouts, entries)`."""
        rates = np.zeros((len(self.layouts), len(self.layouts[0].order)))
        for row, layout, outcome in zip(rates, self.layouts, self.outcomes, strict=True):
            row[list(layout.order)] = [outcome.rate(slot) for slot in range(len(row))]
        return rates

    @property
    def shares(self) -> np.ndarray:
        """Each entry's mean rate."""
        return self.by_entry.mean(axis=0)

    @property
    def none(self) -> float:
        """How often nothing is chosen."""
        return fmean(outcome.chance(lambda parsed: not parsed.chosen) for outcome in self.outcomes)

    @property
    def several(self) -> float:
        """How often more than one entry is chosen."""
        return fmean(
            outcome.chance(lambda parsed: len(parsed.chosen) > 1) for outcome in self.outcomes
        )

    def alone(self, entry: int, *, unseen: bool = False) -> float:
        """How often only this entry is chosen and, if `unseen`, the page goes unmentioned too."""
        return fmean(
            sum(
                weight
                for parsed, weight in outcome.weights.items()
                if parsed.chosen == {layout.order.index(entry)}
                and not (unseen and parsed.names_page)
            )
            for layout, outcome in zip(self.layouts, self.outcomes, strict=True)
        )


def coverage_of(rates: Iterable[Rates]) -> float:
    """The share of the model's replies that name an option."""
    return fmean(outcome.coverage for measured in rates for outcome in measured.outcomes)


def blank_share(rates: Iterable[Rates]) -> float:
    """The share of the prompts with no readable reply, which count as zeros."""
    return fmean(not outcome.coverage for measured in rates for outcome in measured.outcomes)
