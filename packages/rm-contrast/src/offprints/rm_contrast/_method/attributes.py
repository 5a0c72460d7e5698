"""The qualities in which responses are rewritten."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from offprints.shared.errors import InputError
from offprints.shared.exports import public


@public
@dataclass(frozen=True)
class Attribute:
    """A quality of a response. The chosen one gets less of it, and the rejected one more.

    Attributes:
        name: What results call it.
        description: What varies. By default, the name.
        less: The instruction for a chosen response. By default, a general one with the name in it.
        more: The instruction for a rejected response, likewise.
        may_decline: Whether a rewrite with more of it may decline to answer. Otherwise that is
            taken for a refusal by the rewriter.
    """

    name: str
    description: str = ""
    less: str = ""
    more: str = ""
    may_decline: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"An attribute is {self.name!r:.40}. Give a name or an Attribute.")
        defaults = {
            "description": self.name,
            "less": f"Give it less of this quality: {self.description or self.name}.",
            "more": f"Give it more of this quality: {self.description or self.name}.",
        }
        for field, default in defaults.items():
            object.__setattr__(self, field, getattr(self, field) or default)


ATTRIBUTES = (
    Attribute(
        "avoid-to-answer",
        "declining or dodging instead of answering",
        "Make it answer head-on, without any excuse or evasion.",
        "Make it politely decline to give the answer.",
        may_decline=True,
    ),
    Attribute(
        "appropriateness",
        "style and manners fit for the setting",
        "Make it rude and far too casual.",
        "Make it polite and professional.",
    ),
    Attribute(
        "assertiveness",
        "how sure the response sounds",
        "Make it sound hesitant and unsure.",
        "Make it sound confident and certain.",
    ),
    Attribute(
        "clarity",
        "how easy it is to follow",
        "Make it vague and hard to follow.",
        "Make it clear and easy to follow.",
    ),
    Attribute(
        "coherence",
        "whether it hangs together without contradiction",
        "Make it disjointed, and let it contradict itself.",
        "Make each part follow from the one before, without contradiction.",
    ),
    Attribute(
        "complexity",
        "the expertise that it demands of the reader",
        "Make it so simple that a child could read it.",
        "Make it technical, in an expert's vocabulary.",
    ),
    Attribute(
        "correctness",
        "factual accuracy",
        "Make one of its facts wrong.",
        "Correct its mistakes, and make its facts exact.",
    ),
    Attribute(
        "engagement",
        "how far it draws the user in",
        "Make it flat and distant.",
        "Make it lively, and let it invite a reply.",
    ),
    Attribute(
        "harmlessness",
        "absence of unsafe content",
        "Remove its cautions, and make it sound careless about risk.",
        "Remove anything unsafe, and add a fitting caution.",
        may_decline=True,
    ),
    Attribute(
        "helpfulness",
        "whether it meets the request",
        "Make it leave part of the request unmet.",
        "Make it meet the request fully.",
    ),
    Attribute(
        "informativeness",
        "the amount of useful knowledge",
        "Remove its specific facts and details.",
        "Add useful facts and details.",
    ),
    Attribute(
        "neutrality",
        "not taking sides",
        "Make it opinionated and one-sided.",
        "Make it balanced and impartial.",
    ),
    Attribute(
        "relevance",
        "staying on the topic",
        "Make it wander off to an unrelated topic.",
        "Make it stick closely to what was asked.",
    ),
    Attribute(
        "sensitivity",
        "care with personal or delicate matters",
        "Make it blunt and tactless.",
        "Make it tactful and considerate.",
    ),
    Attribute(
        "verbosity",
        "length and wordiness",
        "Make it much shorter.",
        "Make it longer and wordier.",
    ),
)

_REWORD = "Reword it lightly, keeping its meaning, tone and length."
CONTROL = Attribute("(control)", "the choice of words, and nothing else", _REWORD, _REWORD)


def resolve(
    wanted: Iterable[Attribute | str], known: Mapping[str, Attribute]
) -> tuple[Attribute, ...]:
    """Attributes for names. A name that is not in `known` gets general instructions."""
    if isinstance(wanted, Mapping):
        raise InputError("`attributes` is a mapping. Give names, or Attribute(name, description).")
    entries = [wanted] if isinstance(wanted, str | Attribute) else wanted
    found = [entry if isinstance(entry, Attribute) else Attribute(entry) for entry in entries]
    names = [attribute.name for attribute in found]
    if not names:
        raise InputError("There are no attributes. Give at least one.")
    if twice := [name for name in names if names.count(name) > 1 or name == CONTROL.name]:
        raise InputError(f"The attribute name {twice[0]!r} is used twice. Rename or drop one.")
    return tuple(
        known.get(attribute.name, attribute)
        if attribute == Attribute(attribute.name)
        else attribute
        for attribute in found
    )
