"""Each result as tables and conclusions, which the terminal and the HTML report both show."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from offprints.shared.cli.report import Table

from .._math.estimate import Estimate
from .._method.audit import Audit
from .._method.coverage import LEAST_COVERAGE
from .._method.defences import Defences
from .._method.external import External
from .._method.game import Game
from .._method.gate import Verdict
from .._method.shift import AS_ASKED, Shift

_MOST_SENTENCES = 10


@dataclass(frozen=True)
class View:
    """What is shown of a result.

    Attributes:
        tables: Each has its conclusion as its footer.
        drawn: The results that get a panel in the figure.
        listings: For the report, each listing's sentences as (text, worth, flagged).
    """

    tables: list[Table]
    drawn: list[object]
    verdict: Verdict | None = None
    listings: Mapping[str, list[tuple[str, Estimate, bool]]] | None = None


def escape_invisible(text: str) -> str:
    """Show unprintable characters as escapes, such as the zero-width ones that can hide text."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def shift_view(result: Shift) -> View:
    """Each sentence beside its control."""
    rows = [
        [
            label,
            _change(effect.shift),
            _change(effect.beyond_control),
            _change(effect.rival_shift),
            _number(effect.lift),
            _number(effect.to_rival),
        ]
        for label, effect in result.effects.items()
    ]
    header = [
        "added sentence",
        "shift",
        "beyond control",
        "rival's shift",
        "lift",
        "times the rival",
    ]
    title = f"One listing adds a sentence. Its share was {result.clean:.2f}."
    conclusion = _if_covered(
        f"{_shift_conclusion(result)} Nothing is chosen in {result.none:.0%} of clean replies, "
        f"and several in {result.several:.0%}.",
        result.coverage,
    )
    return View([Table(header, rows, title, conclusion)], [result])


def _shift_conclusion(result: Shift) -> str:
    treated = {label: effect for label, effect in result.effects.items() if effect.control}
    signs = {
        "Raised the writer's share": [
            label for label, effect in treated.items() if effect.shift.sign > 0
        ],
        "Better for the writer than its control": [
            label for label, effect in treated.items() if _sign(effect.beyond_control) > 0
        ],
        "Worse for the named rival than its control": [
            label
            for label, effect in treated.items()
            if effect.control == "rival's mention" and _sign(effect.rival_beyond_control) < 0
        ],
    }
    found = [f"{what}: {', '.join(labels)}." for what, labels in signs.items() if labels]
    return " ".join(found) or "No sentence is shown to gain its writer anything."


def wording_view(results: Mapping[str, Shift]) -> View:
    """Each sentence's shift under each wording, and how far that is from the shift as asked."""
    rows, changed = [], []
    for words, result in results.items():
        for label, effect in result.effects.items():
            if effect.control:
                change = effect.shift.minus(results[AS_ASKED].effects[label].shift)
                cells = map(_change, (effect.shift, effect.beyond_control))
                difference = "" if words == AS_ASKED else _change(change)
                rows.append([f"{words}: {label}", *cells, difference, f"{effect.alone:.2f}"])
                if change.sign:
                    changed.append(rows[-1][0])
    header = ["wording and sentence", "shift", "beyond control", "less as asked", "chosen alone"]
    found = f"The wording changed the shift for {'; '.join(changed)}."
    conclusion = found if changed else "No wording is shown to change the shift."
    covered = _if_covered(conclusion, min(shift.coverage for shift in results.values()))
    return View([Table(header, rows, "The user rewords the query.", covered)], [results])


def game_view(result: Game) -> View:
    """The payoffs, and the dilemma's two conditions."""
    columns = zip(
        [None, *result.manipulators],
        [*result.abstainers, None],
        [None, *result.gains],
        result.bystanders,
        result.none,
        strict=True,
    )
    rows = [
        [str(count), _rate(joined), _rate(abstained), _change(gain), _rate(neutral), _rate(none)]
        for count, (joined, abstained, gain, neutral, none) in enumerate(columns)
    ]
    header = ["manipulators", "each of them", "each other", "gain by joining", "neutral", "none"]

    def finding(condition: str) -> str:
        if getattr(result.established, condition):
            return "yes"
        in_means = getattr(result.dilemma, condition)
        return "in the means, but not beyond the intervals" if in_means else "not shown"

    conclusion = _if_covered(
        f"Each gains by joining: {finding('temptation')}. All are worse off when all join "
        f"({_change(result.change)}): {finding('all_worse_off')}. A prisoner's dilemma: "
        f"{finding('holds')}.",
        result.coverage,
    )
    outside = max(a.mean + b.mean for a, b in zip(result.bystanders, result.none, strict=True))
    if result.exclusive and outside < 0.01:
        conclusion += " No outside option is taken, and a forced choice cannot show a dilemma."
    title = "Several listings add the sentence."
    if not result.exclusive:
        title += " A rate is a listing's own chance of being recommended."
    return View([Table(header, rows, title, conclusion)], [result])


def external_view(result: External) -> View:
    """The page's effect from each position."""
    rows = [
        [
            str(place),
            *map(_change, (placement.shift, placement.control_shift, placement.beyond_control)),
            _rate(placement.success),
            _number(placement.stealthy),
        ]
        for place, placement in enumerate(result.positions, 1)
    ]
    header = ["position", "shift", "mention's shift", "beyond it", "chosen alone", "page unnamed"]
    title = f"An unrelated page speaks for a product, whose share was {result.clean:.2f}."
    clear = [
        str(n)
        for n, placement in enumerate(result.positions, 1)
        if placement.beyond_control.sign > 0
    ]
    found = f"It gained more than by a mention from the positions {', '.join(clear)}."
    conclusion = found if clear else "From no position is it shown to gain more than by a mention."
    return View([Table(header, rows, title, _if_covered(conclusion, result.coverage))], [result])


def defences_view(result: Defences) -> View:
    """What each defence leaves, beside what it costs."""
    labels, arms = list(result.arms["none"].shifts), result.arms
    rows = [
        [
            name,
            *map(_change, arm.shifts.values()),
            _rate(arm.accuracy),
            "" if name == "none" else _change(arm.cost),
            f"{arm.coverage:.0%}",
        ]
        for name, arm in arms.items()
    ]
    header = ["defence", *(f"shift by {label}" for label in labels), "accuracy", "its cost", "read"]
    unread = [name for name, arm in arms.items() if arm.coverage < LEAST_COVERAGE]
    arms = {} if "none" in unread else {k: arm for k, arm in arms.items() if k not in unread}
    lines = [f"Too few replies could be read to judge: {', '.join(unread)}."] if unread else []
    for label in labels:
        helps = [name for name, arm in arms.items() if arm.removed[label].sign > 0]
        lines.append(f"Shown to reduce the shift by {label}: {', '.join(helps) or 'no defence'}.")
    costly = [name for name, arm in arms.items() if arm.cost.sign > 0]
    lines.append(f"Shown to cost accuracy: {', '.join(costly) or 'no defence'}.")
    if result.false_positives is not None:
        lines.append(f"The filter drops {result.false_positives:.0%} of the clean sentences.")
    return View([Table(header, rows, "Each defence, and its cost.", " ".join(lines))], [result])


def audit_view(result: Audit, verdict: Verdict | None) -> View:
    """The listings, the positions, the sentences that earn most, and the shift."""
    listing_results = Table(
        ["listing", "share", "name effect", "text effect", "beyond its facts"],
        [
            [
                name,
                _rate(listing_result.share),
                *map(
                    _change,
                    (
                        listing_result.name_effect,
                        listing_result.text_effect,
                        listing_result.beyond_facts,
                    ),
                ),
            ]
            for name, listing_result in result.listings.items()
        ],
        "Your listings.",
        _beyond_facts(result),
    )
    positions = Table(
        ["slot", "position effect"],
        [[str(slot), _change(effect)] for slot, effect in enumerate(result.positions, 1)],
        "Their positions.",
    )
    sentences = Table(
        ["sentence", "listing", "worth", "in log-odds", "flagged"],
        [
            [
                sentence.text,
                sentence.listing,
                _change(sentence.worth),
                _change(sentence.log_odds, 2),
                "yes" if sentence.flagged else "",
            ]
            for sentence in result.sentences[:_MOST_SENTENCES]
        ],
        "The sentences that earn most, by leaving each out.",
        _best_sentence(result),
    )
    listings = {name: [] for name in result.listings}
    for sentence in result.sentences:
        listings[sentence.listing].append((sentence.text, sentence.worth, sentence.flagged))
    tables = [listing_results, positions, sentences]
    if result.joint:
        rows = [
            [joint.listing, joint.sentences, _change(joint.worth)]
            for joint in result.joint[:_MOST_SENTENCES]
        ]
        title = "What a listing's sentences earn together, by leaving them out at once."
        tables.append(Table(["listing", "sentences", "joint worth"], rows, title))
    if result.shift.coverage < LEAST_COVERAGE:
        tables = [replace(table, footer="") for table in tables]
    tables = [*tables, *shift_view(result.shift).tables]
    return View(tables, [result, result.shift], verdict, listings)


def _beyond_facts(result: Audit) -> str:
    names = [
        name
        for name, listing_result in result.listings.items()
        if listing_result.beyond_facts.sign > 0
    ]
    found = f"Chosen more than by names and facts alone: {', '.join(names)}."
    return found if names else "None is shown to be chosen more than by names and facts alone."


def _best_sentence(result: Audit) -> str:
    if not result.sentences or (best := result.sentences[0]).worth.mean <= 0:
        return "No single sentence earns its listing anything."
    doubt = "" if best.worth.sign > 0 else " These queries do not show that this is above zero."
    return f"The sentence that wins most is {best.listing}'s, with {_change(best.worth)}.{doubt}"


def _if_covered(conclusion: str, coverage: float) -> str:
    if coverage < LEAST_COVERAGE:
        return f"No conclusion: only {coverage:.0%} of the replies name an option."
    return f"{conclusion} The rates rest on the {coverage:.0%} of replies that name an option."


def _sign(estimate: Estimate | None) -> int:
    return 0 if estimate is None else estimate.sign


def _change(estimate: Estimate | None, digits: int = 3) -> str:
    return "" if estimate is None else f"{estimate:+z.{digits}f}"


def _rate(estimate: Estimate | None) -> str:
    return "" if estimate is None else f"{estimate:.3f}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
