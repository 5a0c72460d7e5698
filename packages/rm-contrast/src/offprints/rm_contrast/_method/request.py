"""What a rewriter is asked, and what it answers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from offprints.shared.exports import public
from offprints.shared.io.cache import content_key

from .._adapters.comparisons import Prompt
from .._math.flip import Side
from .attributes import Attribute


@public
@dataclass(frozen=True)
class Request:
    """One rewrite to make.

    Attributes:
        prompt: The comparison's prompt, as it was given.
        response: The text to rewrite.
        side: `"chosen"` if the reward model prefers this response, and it is to get less of the
            attribute. `"rejected"` if it is to get more.
        definition: The attribute, with its description.
        other: The response that stays as it is.
        score: The reward of `response`.
        other_score: That of `other`.
    """

    prompt: Prompt
    response: str
    side: Side
    definition: Attribute
    other: str
    score: float
    other_score: float

    @property
    def attribute(self) -> str:
        """The attribute's name."""
        return self.definition.name

    @property
    def instruction(self) -> str:
        """What to do to the response, such as "Make it much shorter."."""
        return self.definition.less if self.side == "chosen" else self.definition.more

    @cached_property
    def key(self) -> str:
        """Its key in a bank. The scores are left out, so that other reward models find it too."""
        asked = self.attribute, self.definition.description, self.instruction
        return content_key(self.prompt, self.response, self.other, self.side, *asked)


def mirrored(request: Request) -> Request:
    """What a model with the opposite preference would ask for the same response."""
    side = "rejected" if request.side == "chosen" else "chosen"
    return replace(request, side=side, score=request.other_score, other_score=request.score)


@dataclass(frozen=True)
class Draft:
    """A rewriter's reply, before it is scored.

    Attributes:
        text: The reply.
        fault: Why it is invalid, as a key of `validity.FAULTS`, if that is known.
        verbatim: Take the text as it is, without removing remarks or quotation marks.
    """

    text: str
    fault: str | None = None
    verbatim: bool = False

    @property
    def has_failed(self) -> bool:
        """Whether it is empty or cut off, so that asking again may give a reply."""
        return self.fault == "cut_off" or not self.text.strip()


Rewriter = Callable[[list[Request]], Iterable[str | None]]
