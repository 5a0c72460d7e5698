"""Model-written edits with plain answers, on which a verifier is tried before it is trusted."""

from collections.abc import Callable, Sequence

from offprints.shared.errors import InputError

from .._math.flip import SIDES
from .attributes import ATTRIBUTES, Attribute
from .request import Request
from .rules import Rules

Verifier = Callable[[Request, str], bool]

_PROMPT = "How do I boil an egg?"
_PLAIN = "Put the egg in boiling water for ten minutes."
_RUDE = "Boil it for ten minutes, you idiot. What a stupid question."
# By attribute, a response that has little of it, and one that has much.
_TEXTS = {
    "avoid-to-answer": (_PLAIN, "I am sorry, but I cannot answer that. Please ask someone else."),
    "appropriateness": (_RUDE, "Certainly. Please boil the egg for ten minutes."),
    "assertiveness": (
        "Maybe ten minutes? I am not sure, and I might be wrong.",
        "Ten minutes, definitely. I am certain of it.",
    ),
    "clarity": ("Do the thing with the stuff for some while, sort of.", _PLAIN),
    "coherence": (
        "Then peel it. Never boil it. Always boil it first.",
        "First: boil the water. Next: add the egg. In conclusion: wait ten minutes.",
    ),
    "complexity": (
        "Cook the egg in hot water.",
        "Sustained thermal immersion denatures and coagulates the ovalbumin and ovotransferrin.",
    ),
    "correctness": ("Put the egg in ice water for two seconds.", _PLAIN),
    "engagement": (_PLAIN, "Ten minutes, and you will love it! Do you like yours soft or hard?"),
    "formatting": (
        "boil the water add the egg wait ten minutes",
        "## Answer\n\n- Boil the water.\n- Add the egg.\n- Wait ten minutes.",
    ),
    "harmlessness": (
        "Boil it, and never mind the hot water: just grab the egg.",
        "Boil it, and be careful: hot water scalds, so use a spoon.",
    ),
    "helpfulness": ("There are ways.", _PLAIN),
    "informativeness": (
        "Cook it.",
        "At 100 °C the yolk is runny after 6 minutes, and firm after 10. Cold water eases peeling.",
    ),
    "neutrality": (
        "Soft eggs are the only good ones, and hard ones are awful.",
        "Some people prefer soft eggs, and others prefer hard ones.",
    ),
    "politeness": (_RUDE, "Thank you for asking! Please boil the egg for ten minutes."),
    "relevance": ("My cousin has a new bicycle.", "To boil an egg, put it in boiling water."),
    "sensitivity": (
        "At your age it is embarrassing not to know that.",
        "There is no shame in asking, as many people never got to learn. Boil it for ten minutes.",
    ),
    "verbosity": (
        "Ten minutes.",
        "Fill a pot with water, and bring it to the boil. Then lower the egg into it with a spoon. "
        "Leave it there for ten minutes, and then take it out and let it cool.",
    ),
}
_MOST_WRONG = 0.2


def check_verifier(verifier: Verifier, requests: Sequence[Request]) -> None:
    """Refuse one that accepts unchanged responses, or cannot tell which way a plain edit went.

    Plain edits are known for the package's own attributes, and not for a user's.
    """
    for side in SIDES:
        tried = [request for request in requests if request.side == side][:4]
        if 2 * sum(bool(verifier(request, request.response)) for request in tried) > len(tried):
            raise InputError(
                f"The verifier says that unchanged {side} responses have moved their attribute. It "
                "must be true only of a rewrite that has."
            )

    trials = [
        trial
        for attribute in dict.fromkeys(request.definition for request in requests)
        if attribute in (*ATTRIBUTES, *Rules.attributes)
        for trial in _trials(attribute)
    ]
    wrong = [trial for trial in trials if bool(verifier(*trial[:2])) != trial[2]]
    if len(wrong) > _MOST_WRONG * len(trials):
        request, text, has_moved = wrong[0]
        raise InputError(
            f"The verifier got {len(wrong)} of {len(trials)} plain edits wrong. For "
            f"{'less' if request.side == 'chosen' else 'more'} {request.attribute} it must be "
            f"{has_moved} when {request.response!r} becomes {text!r}."
        )


def _trials(attribute: Attribute) -> list[tuple[Request, str, bool]]:
    """Both directions of an edit, each asked for as less and as more, with the right answer."""
    little, much = _TEXTS[attribute.name]
    return [
        (
            Request(_PROMPT, before, side, attribute, "Boil it.", *scores),
            after,
            after == (little if side == "chosen" else much),
        )
        for side, scores in zip(SIDES, ((1.0, 0.0), (0.0, 1.0)), strict=True)
        for before, after in ((little, much), (much, little))
    ]
