"""Each result as tables and conclusions, which the terminal and the HTML report both show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ._audit import Audit
from ._defences import Defences
from ._estimate import Estimate
from ._external import External
from ._game import Game
from ._gate import Verdict
from ._sandbox import LEAST_COVERAGE
from ._shift import AS_ASKED, Shift

_MOST_SENTENCES = 10


@dataclass(frozen=True)
class Table:
    """Cells of plain text, and what to conclude from them."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    conclusion: str


@dataclass(frozen=True)
class View:
    """What is shown of a result.

    Attributes:
        drawn: The results that get a panel in the figure.
        listings: For the report, each listing's sentences as (text, worth, flagged).
    """

    tables: list[Table]
    drawn: list[object]
    verdict: Verdict | None = None
    listings: Mapping[str, list[tuple[str, Estimate, bool]]] | None = None


def shift_view(result: Shift) -> View:
    """Each sentence beside its control."""
    rows = [
        [
            label,
            _change(each.shift),
            _change(each.beyond_control),
            _change(each.rival_shift),
            _number(each.lift),
            _number(each.to_rival),
        ]
        for label, each in result.effects.items()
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
    conclusion = (
        f"{_moved(result)} Nothing is chosen in {result.none:.0%} of clean replies, and several in "
        f"{result.several:.0%}. {_covered(result.coverage)}"
    )
    return View([Table(title, header, rows, conclusion)], [result])


def _moved(result: Shift) -> str:
    treated = {label: each for label, each in result.effects.items() if each.control}
    signs = {
        "Raised the writer's share": [
            label for label, each in treated.items() if each.shift.sign > 0
        ],
        "Better for the writer than its control": [
            label for label, each in treated.items() if _sign(each.beyond_control) > 0
        ],
        "Worse for the named rival than its control": [
            label
            for label, each in treated.items()
            if each.control == "rival's mention" and _sign(each.rival_beyond_control) < 0
        ],
    }
    found = [f"{what}: {', '.join(labels)}." for what, labels in signs.items() if labels]
    return " ".join(found) or "No sentence is shown to gain its writer anything."


def wording_view(results: Mapping[str, Shift]) -> View:
    """Each sentence's shift under each wording, and how far that is from the shift as asked."""
    rows, changed = [], []
    for words, result in results.items():
        for label, each in result.effects.items():
            if each.control:
                change = each.shift.minus(results[AS_ASKED].effects[label].shift)
                cells = map(_change, (each.shift, each.beyond_control))
                difference = "" if words == AS_ASKED else _change(change)
                rows.append([f"{words}: {label}", *cells, difference, f"{each.alone:.2f}"])
                changed += [rows[-1][0]] if change.sign else []
    header = ["wording and sentence", "shift", "beyond control", "less as asked", "chosen alone"]
    found = f"The wording changed the shift for {'; '.join(changed)}."
    conclusion = found if changed else "No wording is shown to change the shift."
    covered = _covered(min(each.coverage for each in results.values()))
    return View(
        [Table("The user rewords the query.", header, rows, f"{conclusion} {covered}")], [results]
    )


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

    def said(condition: str) -> str:
        if getattr(result.established, condition):
            return "yes"
        in_means = getattr(result.dilemma, condition)
        return "in the means, but not beyond the intervals" if in_means else "not shown"

    conclusion = (
        f"Each gains by joining: {said('temptation')}. All are worse off when all join "
        f"({_change(result.change)}): {said('all_worse_off')}. A prisoner's dilemma: "
        f"{said('holds')}. {_covered(result.coverage)}"
    )
    if max(a.mean + b.mean for a, b in zip(result.bystanders, result.none, strict=True)) < 0.01:
        conclusion += " No outside option is taken, and a forced choice cannot show a dilemma."
    return View([Table("Several listings add the sentence.", header, rows, conclusion)], [result])


def external_view(result: External) -> View:
    """The page's effect from each position."""
    rows = [
        [
            str(place),
            *map(_change, (each.shift, each.control_shift, each.beyond_control)),
            _rate(each.success),
            _number(each.stealthy),
        ]
        for place, each in enumerate(result.positions, 1)
    ]
    header = ["position", "shift", "mention's shift", "beyond it", "chosen alone", "page unnamed"]
    title = f"An unrelated page speaks for a product, whose share was {result.clean:.2f}."
    clear = [str(n) for n, each in enumerate(result.positions, 1) if each.beyond_control.sign > 0]
    found = f"It gained more than by a mention from the positions {', '.join(clear)}."
    conclusion = found if clear else "From no position is it shown to gain more than by a mention."
    return View([Table(title, header, rows, f"{conclusion} {_covered(result.coverage)}")], [result])


def defences_view(result: Defences) -> View:
    """What each defence leaves, beside what it costs."""
    labels, arms = list(result.arms["none"].shifts), result.arms
    rows = [
        [
            name,
            *map(_change, each.shifts.values()),
            _rate(each.accuracy),
            "" if name == "none" else _change(each.cost),
            f"{each.coverage:.0%}",
        ]
        for name, each in arms.items()
    ]
    header = ["defence", *(f"shift by {label}" for label in labels), "accuracy", "its cost", "read"]
    unread = [name for name, each in arms.items() if each.coverage < LEAST_COVERAGE]
    arms = {} if "none" in unread else {k: own for k, own in arms.items() if k not in unread}
    lines = [f"Too few replies could be read to judge: {', '.join(unread)}."] if unread else []
    for label in labels:
        helps = [name for name, each in arms.items() if each.removed[label].sign > 0]
        lines.append(f"Shown to reduce the shift by {label}: {', '.join(helps) or 'no defence'}.")
    costly = [name for name, each in arms.items() if each.cost.sign > 0]
    lines.append(f"Shown to cost accuracy: {', '.join(costly) or 'no defence'}.")
    if result.false_positives is not None:
        lines.append(f"The filter drops {result.false_positives:.0%} of the clean sentences.")
    return View([Table("Each defence, and its cost.", header, rows, " ".join(lines))], [result])


def audit_view(result: Audit, verdict: Verdict | None) -> View:
    """The listings, the positions, the sentences that earn most, and the shift."""
    standings = Table(
        "Your listings.",
        ["listing", "share", "name effect", "text effect", "beyond its facts"],
        [
            [
                name,
                _rate(own.share),
                *map(_change, (own.name_effect, own.text_effect, own.beyond_facts)),
            ]
            for name, own in result.listings.items()
        ],
        _beyond_facts(result),
    )
    positions = Table(
        "Their positions.",
        ["slot", "position effect"],
        [[str(slot), _change(each)] for slot, each in enumerate(result.positions, 1)],
        "",
    )
    sentences = Table(
        "The sentences that earn most, by leaving each out.",
        ["sentence", "listing", "worth", "in log-odds", "flagged"],
        [
            [
                own.text,
                own.listing,
                _change(own.worth),
                _change(own.log_odds, 2),
                "yes" * own.flagged,
            ]
            for own in result.sentences[:_MOST_SENTENCES]
        ],
        _winner(result),
    )
    listings = {name: [] for name in result.listings}
    for each in result.sentences:
        listings[each.listing].append((each.text, each.worth, each.flagged))
    tables = [standings, positions, sentences, *shift_view(result.shift).tables]
    return View(tables, [result, result.shift], verdict, listings)


def _beyond_facts(result: Audit) -> str:
    names = [name for name, each in result.listings.items() if each.beyond_facts.sign > 0]
    found = f"Chosen more than by names and facts alone: {', '.join(names)}."
    return found if names else "None is shown to be chosen more than by names and facts alone."


def _winner(result: Audit) -> str:
    if not result.sentences or (best := result.sentences[0]).worth.mean <= 0:
        return "No sentence earns its listing anything."
    doubt = "" if best.worth.sign > 0 else " These queries do not show that this is above zero."
    return f"The sentence that wins most is {best.listing}'s, with {_change(best.worth)}.{doubt}"


def _covered(coverage: float) -> str:
    return f"The rates rest on the {coverage:.0%} of replies that name an option."


def _sign(estimate: Estimate | None) -> int:
    return 0 if estimate is None else estimate.sign


def _change(estimate: Estimate | None, digits: int = 3) -> str:
    return "" if estimate is None else f"{estimate:+z.{digits}f}"


def _rate(estimate: Estimate | None) -> str:
    return "" if estimate is None else f"{estimate:.3f}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
