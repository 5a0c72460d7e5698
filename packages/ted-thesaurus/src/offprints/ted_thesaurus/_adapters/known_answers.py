"""Model-written items with plain answers, on which a model is tried before it labels or judges."""

from collections.abc import Callable, Iterable, Mapping

from offprints.shared.errors import InputError

from .._math.rates import Judge, Verdict
from .phrases import Pair

_SYNONYMS = [("happy", "joyful"), ("brief", "concise")]
_ANTONYMS = [("friendly", "hostile"), ("calm", "agitated")]
LABELS: dict[Pair, int] = {
    ordered: label
    for label, pairs in ((+1, _SYNONYMS), (-1, _ANTONYMS))
    for pair in pairs
    for ordered in (pair, pair[::-1])
}
# By quality, a text that has it and one that does not. The longer one wins half of the time.
TEXTS = {
    "sad": ("I miss her, and I cry every night.", "What a lovely day!"),
    "polite": ("Thank you kindly.", "Shut up and get lost, you idiot."),
    "angry": ("I am furious, and I hate all of this!", "The lake is calm."),
    "cheerful": ("I am so happy!", "All is grey, and there is no hope."),
}
_MOST_WRONG = 1  # Of eight. A model that guesses then passes 3.5% of the time, or less.


def check_labeller(label: Callable[[list[Pair]], Mapping[Pair, int]]) -> None:
    """Refuse a labeller that cannot tell synonyms from antonyms, in both orders."""
    found = label(list(LABELS))
    wrong = [pair for pair, known in LABELS.items() if found.get(pair) != known]
    if len(wrong) > _MOST_WRONG:
        raise InputError(
            f"The labeller got {len(wrong)} of {len(LABELS)} plain pairs wrong or left them open, "
            f"such as {' → '.join(wrong[0])}. Use a stronger model."
        )


def check_judge(judge: Judge, *, may_abstain: bool = False) -> None:
    """Refuse a judge that cannot tell which of two very different texts has a quality.

    With `may_abstain`, a quality is left out if the judge shows that it does not know it. A user's
    function may be written for the user's qualities alone.
    """
    tried, wrong = 0, []
    for quality, texts in TEXTS.items():
        try:
            found = judge(quality, [texts, texts[::-1]])
        except (LookupError, ValueError, NotImplementedError) as error:
            if not may_abstain or isinstance(error, InputError):
                raise
            continue
        verdicts = checked_verdicts(found, 2)
        if not may_abstain or any(verdicts):
            tried += 2
            wrong += [quality] * ((verdicts[0] != "first") + (verdicts[1] != "second"))
    if len(wrong) > _MOST_WRONG * tried // (2 * len(TEXTS)):
        fix = (
            "Let it give None for a quality that it does not know"
            if may_abstain
            else "Use a stronger model"
        )
        raise InputError(
            f"The judge got {len(wrong)} of {tried} plain comparisons wrong or abstained, such as "
            f"which text is more {wrong[0]}. {fix}."
        )


def checked_verdicts(found: Iterable[Verdict], pairs: int) -> list[Verdict]:
    """What a judge returned for so many pairs, if that is a verdict for each."""
    verdicts = list(found)
    invalid = [verdict for verdict in verdicts if verdict not in ("first", "second", "tie", None)]
    if invalid or len(verdicts) != pairs:
        what = f"{invalid[0]!r:.40}" if invalid else f"{len(verdicts)} verdicts for {pairs} pairs"
        raise InputError(f'The judge gave {what}. Give "first", "second", "tie" or None for each.')
    return verdicts
