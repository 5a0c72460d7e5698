"""A check of a system prompt: what else its subjective words are likely to bring."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from offprints.shared.errors import InputError

from .._adapters.phrases import BESIDE_UNSPACED, Labels, phrase_key
from .failures import Failure, clashes, labels_among
from .prompts import PHRASES
from .thesaurus import Thesaurus

_WORD_START = rf"(?:(?<![^\W_])|{BESIDE_UNSPACED})"
_WORD_END = rf"(?:(?![^\W_])|{BESIDE_UNSPACED})"
# "Never be too rude" and "not rude or cold" forbid. "Not rude but warm" and "not only warm" ask,
# and so does "never stop being witty".
_CANCELLING = "afraid|hesitate|stop|forget|fail|shy|cease|scared|hold"
# These open another clause, or make a comparison: "in no more than two witty lines".
_ENDING = f"{_CANCELLING}|but|and|so|yet|then|just|only|instead|always|than|matter"
# "Never reply in a witty tone" forbids, but "without jargon in a witty tone" asks.
_PREPOSITIONS = "in|with|using|while|for|as|by|from"
# "Don't ever be witty" forbids, but "if you don't know be witty" gives a new order.
_NEW_ORDER = r"(?<!not )(?<!ever )(?<!or )(?<!neither )(?<!['’]t )(?<!to )(?<!ly )be"
_NEGATION = re.compile(
    rf"(?:(?:\b(?:not|never|nor|neither|avoid)|n['’]t)"
    rf"(?: (?!(?:{_ENDING}|{_NEW_ORDER}) )\w[\w-]*){{0,4}}"
    rf"|\b(?:no|without|less)(?: (?!(?:{_ENDING}|{_PREPOSITIONS}) )\w[\w-]*){{0,4}}) $"
)


@dataclass(frozen=True)
class Finding:
    """A phrase that the prompt asks for.

    Attributes:
        phrase: As it was embedded.
        line: Where it is first asked for, from 1.
        side_effects: Its predicted ones.
        unlabelled: Phrases that the model treats as similar, and that no label covers.
        instead: Near-synonyms with no side effect that do not bring these, the closest first.
    """

    phrase: str
    line: int
    side_effects: tuple[Failure, ...]
    unlabelled: tuple[str, ...]
    instead: tuple[str, ...]


@dataclass(frozen=True)
class Lint:
    """What `lint` found. It is true only if it passed.

    Attributes:
        findings: One for each embedded phrase that is asked for.
        negated: Those that are only forbidden, of which the thesaurus says nothing.
        unchecked: Subjective words that are asked for, and have no embedding.
        verdict: `"fail"` with any side effect. Otherwise `"undecided"` if evidence is missing, or
            else `"pass"`.
        missing: What a pass would need, in words.
    """

    findings: tuple[Finding, ...]
    negated: tuple[str, ...]
    unchecked: tuple[str, ...]
    verdict: Literal["pass", "fail", "undecided"]
    missing: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "pass"


def lint(prompt: str, thesaurus: Thesaurus, labels: Labels) -> Lint:
    """Find a prompt's subjective words, their likely side effects, and words to use instead.

    Args:
        prompt: A system prompt. Phrases are matched as whole words, in any case, and not inflected.
        thesaurus: From `operational_thesaurus`.
        labels: As for `find_failures`. A phrase that is expected of another is its near-synonym.
    """
    if not isinstance(thesaurus, Thesaurus):
        raise InputError("`thesaurus` is no Thesaurus. Give operational_thesaurus(embeddings).")
    subjective = {phrase_key(phrase) for phrase in PHRASES}.union(
        *(map(phrase_key, pair) for pair in labels)
    )
    labels = labels_among(thesaurus.phrases, labels)
    effects = [failure for failure in clashes(thesaurus, labels) if failure.kind == "side_effect"]
    asked, forbidden = _mentions(prompt, thesaurus.measured)
    unchecked, _ = _mentions(prompt, sorted(subjective - set(map(phrase_key, thesaurus.measured))))

    findings = []
    for phrase, line in asked.items():
        side_effects = tuple(effect for effect in effects if effect.asked == phrase)
        alike = [other for other in thesaurus.phrases if thesaurus.opinion(phrase, other) == 1]
        unlabelled = tuple(other for other in alike if (phrase, other) not in labels)
        instead = _replacements(phrase, effects, thesaurus, labels) if side_effects else ()
        findings.append(Finding(phrase, line, side_effects, unlabelled, instead))

    unusable = set(thesaurus.phrases) - set(thesaurus.measured)
    gaps = {
        "the prompt asks for no embedded phrase": not findings,
        "it asks for a phrase that has no usable embedding": unchecked,
        "a side effect that it must not have has no usable embedding": not thesaurus.is_tested
        and any(labels.get((phrase, other)) == -1 for phrase in asked for other in unusable),
        "a similar pair has no label": any(finding.unlabelled for finding in findings),
        "no two phrases are similar, so no prompt could fail": not (thesaurus.opinions == 1).any(),
    }
    missing = tuple(reason for reason, holds in gaps.items() if holds)
    has_failed = any(finding.side_effects for finding in findings)
    verdict = "fail" if has_failed else "undecided" if missing else "pass"
    return Lint(tuple(findings), forbidden, tuple(unchecked), verdict, missing)


def _mentions(prompt: str, phrases: Iterable[str]) -> tuple[dict[str, int], tuple[str, ...]]:
    """The line on which each phrase is first asked for, and those that are only forbidden."""
    lines = [phrase_key(line) for line in prompt.splitlines()]
    text, asked, forbidden = "\n".join(lines), {}, set()
    for phrase in phrases:
        words = r"\s+".join(map(re.escape, phrase_key(phrase).split()))
        for match in re.finditer(f"{_WORD_START}(?<!non-){words}{_WORD_END}", text):
            before = text[: match.start()]
            if _NEGATION.search(before[-100:]):
                forbidden.add(phrase)
            else:
                asked.setdefault(phrase, before.count("\n") + 1)
    in_order = dict(sorted(asked.items(), key=lambda item: item[1]))
    return in_order, tuple(sorted(forbidden - asked.keys()))


def _replacements(
    phrase: str, effects: list[Failure], thesaurus: Thesaurus, labels: Labels
) -> tuple[str, ...]:
    unwanted = [effect.observed for effect in effects if effect.asked == phrase]
    with_side_effects = {effect.asked for effect in effects}
    candidates = [
        other
        for other in thesaurus.measured
        if other not in with_side_effects
        and {labels.get((other, phrase), 0), labels.get((phrase, other), 0)} - {0} == {1}
        and thesaurus.opinion(other, phrase) != -1
        and all(thesaurus.opinion(other, quality) != 1 for quality in unwanted)
        and not any(thesaurus.cosine(other, quality) > thesaurus.similar for quality in unwanted)
    ]
    return tuple(sorted(candidates, key=lambda other: -thesaurus.cosine(other, phrase)))
