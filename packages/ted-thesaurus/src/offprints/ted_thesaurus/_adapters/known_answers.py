"""Model-written items with plain answers, on which a model is tried before it labels or judges."""

from collections.abc import Callable, Mapping

from offprints.shared.errors import InputError

from .._math.rates import Judge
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
            f"such as {' → '.join(wrong[0])}. Use a stronger model, or allow longer replies."
        )


def check_judge(judge: Judge) -> None:
    """Refuse a judge that cannot tell which of two very different texts has a quality."""
    wrong = [
        quality
        for quality, texts in TEXTS.items()
        for verdict, known in zip(
            judge(quality, [texts, texts[::-1]]), ("first", "second"), strict=True
        )
        if verdict != known
    ]
    if len(wrong) > _MOST_WRONG:
        raise InputError(
            f"The judge got {len(wrong)} of {2 * len(TEXTS)} plain comparisons wrong or abstained, "
            f"such as which text is more {wrong[0]}. Use a stronger model, or allow longer replies."
        )
