"""A few of a model's replies, by which a reader can check the rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .listings import NONE
from .outcome import Outcome
from .prompt import Prompt
from .replies import parse_reply

_COUNT = 3


@dataclass(frozen=True)
class Example:
    """One prompt and its reply.

    Attributes:
        reply: A sample's text, or the tools that it called. With scores, the likeliest answer.
        counted: The answers that it counts for, or None if it cannot be read.
        probability: With scores, that answer's share.
    """

    message: str
    reply: str | Sequence[str]
    counted: list[str] | None
    probability: float | None = None


def pick_examples(outcomes: Mapping[Prompt, Outcome], *, is_sampled: bool) -> list[Example]:
    """Those of the first, the middle and the last prompt."""
    found = [
        pair for pair in outcomes.items() if not is_sampled or pair[1].first_answer is not None
    ]
    places = sorted({step * (len(found) - 1) // (_COUNT - 1) for step in range(_COUNT)})
    return [_example(*found[place]) for place in places] if found else []


def _example(prompt: Prompt, outcome: Outcome) -> Example:
    if (reply := outcome.first_answer) is None:
        likeliest = max(outcome.weights, key=outcome.weights.__getitem__)
        names = _names(prompt, likeliest.chosen)
        return Example(prompt.message, names[0], names, outcome.weights[likeliest])
    parsed = parse_reply(reply, prompt)
    return Example(prompt.message, reply, _names(prompt, parsed.chosen) if parsed else None)


def _names(prompt: Prompt, chosen: frozenset[int]) -> list[str]:
    return [prompt.answers[place] for place in sorted(chosen)] or [NONE]
