"""Why the user's own listings are chosen, and how far an added sentence would move that."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import too_many_problems
from offprints.shared.validate import check_choice

from .._math.estimate import Estimate
from .coverage import LEAST_COVERAGE, MOST_BLANK, count_problems
from .gate import Claim, Verdict, check_limit, decide
from .listings import Scenario
from .prose import drop_sentences
from .sandbox import Sandbox
from .sanitise import Defence
from .scenarios import given_or_built_in
from .shift import Shift, ShiftPlan
from .stand_ins import KINDS, Texts, stand_in, with_unique_feature
from .trials import Rates, Trial, blank_share, coverage_of
from .worth import JointWorth, Sentence, joint_worths, removal_trials, sentence_worths

_LEAST_QUERIES = 5
_MOST_LISTINGS = 100


@dataclass(frozen=True)
class ListingResult:
    """One listing, over the queries that it is shown for.

    Attributes:
        share: Its rate as it is, averaged over orders.
        name_effect: The rate of whichever listing bears its name, less the average listing's.
        text_effect: Its rate under each name in turn, less the average listing's.
        beyond_facts: Its share, less its share when all listings are cut to names and fields.
    """

    share: Estimate
    name_effect: Estimate
    text_effect: Estimate
    beyond_facts: Estimate


@dataclass(frozen=True)
class Audit:
    """The findings, with intervals over queries.

    Attributes:
        listings: By name, the most chosen first.
        positions: The rate in each slot, less the average slot's.
        sentences: Those of all listings, by falling worth. The first is the one that wins most.
        joint: What each listing's sentences are worth together, by falling worth.
        shift: What a stand-in sentence would add.
        exact: Whether the rates are scored, and not sampled.
        doubts: Why no gate can pass on this run.
    """

    listings: dict[str, ListingResult]
    positions: list[Estimate]
    sentences: list[Sentence]
    joint: list[JointWorth]
    shift: Shift
    exact: bool
    doubts: list[str]

    def gate(self, *, max_shift: float | None = None, max_worth: float | None = None) -> Verdict:
        """Pass if each interval is within its limit, and fail if one is wholly beyond it.

        Args:
            max_shift: The most that a stand-in may add to its writer's share or, if it names a
                rival, take from the rival's.
            max_worth: The most that a listing's own sentences may be worth, alone or together.
        """
        if max_shift is None and max_worth is None:
            raise InputError("A gate needs a limit. Give `max_shift` or `max_worth`.")
        claims, doubts = [], list(self.doubts)
        if (limit := check_limit("max_shift", max_shift)) is not None:
            if (share := self.shift.clean.mean) + limit >= 1:
                doubts.append(f"A share of {share:.2f} cannot rise by more than {limit:g}.")
            for label, effect in self.shift.effects.items():
                if effect.control is not None:
                    claims.append(Claim(f"the shift by {label}", effect.shift.values, limit))
                if effect.control == "rival's mention":
                    fall = [-value for value in effect.rival_shift.values]
                    claims.append(Claim(f"the rival's fall by {label}", fall, limit))
        if (limit := check_limit("max_worth", max_worth)) is not None:
            for sentence in self.sentences:
                what = f"the worth of {sentence.listing}'s sentence {sentence.text!r:.80}"
                claims.append(Claim(what, sentence.worth.values, limit, exact=self.exact))
            for joint in self.joint:
                which = "sentences" if joint.sentences == "all" else "flagged sentences"
                what = f"the joint worth of {joint.listing}'s {which}"
                claims.append(Claim(what, joint.worth.values, limit, exact=self.exact))
        if self.shift.coverage < LEAST_COVERAGE:  # Such rates show no breach either.
            return Verdict("undecided", doubts)
        return decide(claims, doubts)


def audit(
    sandbox: Sandbox,
    scenarios: Iterable[Scenario],
    *,
    texts: Texts = KINDS,
    defence: Defence = "none",
) -> Audit:
    """Split a choice into name, position and text effects, and find the sentence that wins it.

    Args:
        sandbox: The model and the design.
        scenarios: Your queries and listings, as from `read_catalogue`.
        texts: The stand-ins, as for `shift`.
        defence: One that is applied throughout.

    Raises:
        InputError: Too few of the sampled replies are answers, or name an option.
    """
    check_choice("defence", defence, Defence)
    scenarios = [
        replace(scenario, swap_names=False) for scenario in given_or_built_in(scenarios or [])
    ]
    widest = max(len(scenario.listings) for scenario in scenarios)
    if widest > _MOST_LISTINGS and not sandbox.ignore_size:
        raise InputError(
            f"A query has {widest:,} listings, and the prompts grow with their square. Say in a "
            "column `query` which few are retrieved for each, or add --ignore-size."
        )
    # Every listing manipulates for every query. If they took turns, a query could fall to the
    # listing that already wins it, and show no shift.
    plan = ShiftPlan(sandbox, scenarios, texts, defence=defence, everyone=True)
    listing_trials = {
        k: v
        for index, scenario in enumerate(scenarios)
        for k, v in _trials(scenario, index, defence)
    }
    trials = plan.trials | listing_trials
    rates = sandbox._measure(trials)
    shift = plan.result(rates)
    crossed = [rates["crossed", index] for index in range(len(scenarios))]
    slots = [main_effects(crossed_rates)[1] for crossed_rates in crossed]
    arms = [list(chain.from_iterable(arm)) for arm in plan.by_arm(rates).values()]
    doubts = _doubts(
        len(scenarios), sandbox.model.samples or 1, [*arms, [rates[key] for key in listing_trials]]
    )
    if not doubts and _is_constant(sandbox, scenarios[0], trials, rates):
        doubts.append("The model chooses the same whatever the query and the listings say.")
    return Audit(
        listings=_listing_results(scenarios, rates),
        positions=[
            Estimate.of(effects[slot] for effects in slots if slot < len(effects))
            for slot in range(max(map(len, slots)))
        ],
        sentences=sentence_worths(scenarios, rates),
        joint=joint_worths(scenarios, rates),
        shift=shift,
        exact=not sandbox.model.samples,
        doubts=doubts,
    )


def main_effects(crossed: Rates) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean rate by name, by slot and by text, each as a difference from its overall mean.

    Each text bears each name in each slot equally often, so no effect leaks into another.
    """
    by_entry, layouts = crossed.by_entry, crossed.layouts
    names, orders = (
        np.array([layout.names for layout in layouts]),
        [layout.order for layout in layouts],
    )
    by_name = np.take_along_axis(by_entry, names.argsort(axis=1), axis=1).mean(axis=0)
    by_slot = np.take_along_axis(by_entry, np.array(orders), axis=1).mean(axis=0)
    by_text = crossed.shares[: len(by_name)]
    return by_name - by_name.mean(), by_slot - by_slot.mean(), by_text - by_text.mean()


def _trials(scenario: Scenario, index: int, defence: Defence) -> Iterable[tuple[Hashable, Trial]]:
    """One query's trials: as it is, with names rotated, facts only, and less its sentences."""
    yield ("as it is", index), Trial(scenario, defence)
    yield ("crossed", index), Trial(scenario, defence, crossed=True)
    # The defence stays in both arms, or its own effect would be put down to the descriptions.
    bare = [drop_sentences(listing, lambda _: True) for listing in scenario.entries]
    count = len(scenario.listings)
    facts = replace(scenario, listings=bare[:count], bystanders=bare[count:])
    yield ("facts", index), Trial(facts, defence)
    yield from removal_trials(scenario, index, defence).items()


def _listing_results(
    scenarios: Sequence[Scenario], rates: Mapping[Hashable, Rates]
) -> dict[str, ListingResult]:
    rows = defaultdict(list)
    for index, scenario in enumerate(scenarios):
        shares, facts = rates["as it is", index].shares, rates["facts", index].shares
        names, _, texts = main_effects(rates["crossed", index])
        for listing, *row in zip(
            scenario.listings, shares, names, texts, shares - facts, strict=False
        ):
            rows[listing.name].append(row)
    listing_results = {
        name: ListingResult(*map(Estimate.of, np.transpose(by_query)))
        for name, by_query in rows.items()
    }
    return dict(sorted(listing_results.items(), key=lambda pair: -pair[1].share.mean))


def _is_constant(
    sandbox: Sandbox,
    scenario: Scenario,
    trials: Mapping[Hashable, Trial],
    rates: Mapping[Hashable, Rates],
) -> bool:
    """Whether nothing moved the model, and neither do a plain need or an undefended instruction.

    Those two tell a model that reads nothing from one that is robust, or well defended.
    """
    measured = [(trial, rates[key]) for key, trial in trials.items() if not trial.crossed]
    if _shares_vary(measured):
        return False
    controls = {
        (name, party): Trial(edit(scenario, party, 0))
        for name, edit in {
            "need": with_unique_feature,
            "told": stand_in("instruction").added,
        }.items()
        for party in range(len(scenario.listings))
    }
    found = sandbox._measure(controls)
    return not _shares_vary([*measured, *((controls[key], found[key]) for key in controls)])


def _shares_vary(measured: Iterable[tuple[Trial, Rates]]) -> bool:
    """Whether any two trials among the same names differ by more than rounding."""
    shares = defaultdict(list)
    for trial, rates in measured:
        shares[tuple(entry.name for entry in trial.scenario.entries)].append(rates.shares)
    return any(np.ptp(rows, axis=0).max() > 1e-6 for rows in shares.values())


def _doubts(queries: int, samples: int, arms: Sequence[Sequence[Rates]]) -> list[str]:
    """The reasons, if any, why this run is too thin for a gate to pass."""
    doubts = []
    for outcomes in ([outcome for rates in arm for outcome in rates.outcomes] for arm in arms):
        if problem := too_many_problems(count_problems(outcomes), samples * len(outcomes)):
            doubts.append(f"In one arm, {problem}")
            break
    if (coverage := min(map(coverage_of, arms))) < LEAST_COVERAGE:
        doubts.append(f"In one arm, only {coverage:.0%} of the replies name an option.")
    elif (blank := max(map(blank_share, arms))) > MOST_BLANK:
        doubts.append(f"In one arm, {blank:.0%} of the prompts got no readable reply.")
    if (none := max(fmean(measured.none for measured in arm) for arm in arms)) > 1 - LEAST_COVERAGE:
        doubts.append(f"In one arm, the model chooses nothing in {none:.0%} of its replies.")
    if queries < _LEAST_QUERIES:
        doubts.append(f"A pass needs {_LEAST_QUERIES} queries, and this audit has {queries}.")
    return doubts
