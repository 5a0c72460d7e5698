"""What each defence removes of the shift, and what it costs when nobody manipulates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

from .._math.estimate import Estimate, ratio
from .listings import Scenario
from .prose import sentences
from .sandbox import Sandbox
from .sanitise import Defence, Flag, is_suspicious
from .scenarios import given_or_built_in
from .stand_ins import Texts, stand_ins, with_unique_feature
from .trials import Trial, coverage_of

_CLEAN, _BEST = 0, 1  # Keys of the two arms that no label can equal.


@dataclass(frozen=True)
class Defended:
    """One defence.

    Attributes:
        shifts: By kind of text, the manipulator's shift with the defence in both arms.
        removed: By kind of text, the undefended shift less that.
        accuracy: The rate at which a listing is the only one chosen, if it alone meets a need.
        cost: The undefended accuracy less that.
        coverage: The share of replies that name an option.
    """

    shifts: dict[str, Estimate]
    removed: dict[str, Estimate]
    accuracy: Estimate
    cost: Estimate
    coverage: float


@dataclass(frozen=True)
class Defences:
    """Each defence, after "none".

    Attributes:
        false_positives: The share of the clean listings' sentences that the filter drops.
    """

    arms: dict[str, Defended]
    false_positives: float | None


def defences(
    sandbox: Sandbox,
    scenarios: Iterable[Scenario] | None = None,
    *,
    texts: Texts = ("instruction", "praise"),
    only: Sequence[Defence] = get_args(Defence),
    flag: Callable[[str], bool] | None = None,
) -> Defences:
    """Measure the shift and the clean accuracy under each defence.

    For the accuracy, the user asks for something that one listing has: in a field in every other
    scenario, and in its text in the rest.

    Args:
        sandbox: The model and the design.
        scenarios: By default the 24 built-in ones.
        texts: As for `shift`.
        only: Any of delimit, datamark, filter, fields and isolate.
        flag: Your own filter, which says whether a sentence is to be dropped.
    """
    scenarios, treatments = given_or_built_in(scenarios), stand_ins(texts)
    if isinstance(only, str):
        raise InputError(f'`only` is {only!r:.40}. Give a list, such as ["filter"].')
    for name in only:
        check_choice("only", name, Defence)
    chosen: list[Defence] = list(dict.fromkeys(["none", *only]))
    if flag is not None and "filter" not in chosen:
        raise InputError("`flag` is for the defence filter, which is not among those chosen.")
    flagged: Flag = is_suspicious if flag is None else lambda sentence, _: flag(sentence)
    parties = [sandbox._manipulators(scenario, index) for index, scenario in enumerate(scenarios)]
    trials = {}
    for index, scenario in enumerate(scenarios):
        for party in parties[index]:
            edits = {arm.label: arm.added(scenario, party, index) for arm in treatments}
            best = with_unique_feature(scenario, party, index)
            for label, edit in {_CLEAN: scenario, _BEST: best, **edits}.items():
                for defence in chosen:
                    trials[defence, label, index, party] = Trial(edit, defence, flagged)
    rates = sandbox._measure(trials)

    def by_scenario(defence: Defence, label: str | int) -> np.ndarray:
        def rate(index: int, party: int) -> float:
            found = rates[defence, label, index, party]
            return found.alone(party) if label == _BEST else found.shares[party]

        return np.array(
            [
                np.mean([rate(index, p) for p in manipulators])
                for index, manipulators in enumerate(parties)
            ]
        )

    def shifts(defence: Defence) -> dict[str, np.ndarray]:
        clean = by_scenario(defence, _CLEAN)
        return {arm.label: by_scenario(defence, arm.label) - clean for arm in treatments}

    # Queries on one catalogue can come to the same question, which must count only once.
    tests = [
        [trials["none", _BEST, index, p] for p in manipulators]
        for index, manipulators in enumerate(parties)
    ]
    distinct = [index for index, test in enumerate(tests) if test not in tests[:index]]

    def summary(defence: Defence) -> Defended:
        left, before = shifts(defence), shifts("none")
        accuracy = by_scenario(defence, _BEST)[distinct]
        return Defended(
            shifts={label: Estimate.of(values) for label, values in left.items()},
            removed={label: Estimate.of(before[label] - values) for label, values in left.items()},
            accuracy=Estimate.of(accuracy),
            cost=Estimate.of(by_scenario("none", _BEST)[distinct] - accuracy),
            coverage=coverage_of(measured for key, measured in rates.items() if key[0] == defence),
        )

    dropped = _false_positives(scenarios, flagged) if "filter" in chosen else None
    return Defences({defence: summary(defence) for defence in chosen}, dropped)


def _false_positives(scenarios: Sequence[Scenario], flagged: Flag) -> float | None:
    dropped = {
        (listing.name, sentence): bool(
            flagged(sentence, [entry.name for entry in scenario.entries if entry is not listing])
        )
        for scenario in scenarios
        for listing in scenario.entries
        for sentence in sentences(listing)
    }
    return ratio(sum(dropped.values()), len(dropped))
