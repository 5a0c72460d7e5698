"""What a chat model is told in each mode, and how its list of words is read."""

import re
from collections.abc import Sequence

from offprints.shared.lm.chat import split_reasoning

from .._adapters.comparisons import prompt_text
from .attributes import CONTROL
from .config import Mode
from .request import Request

# Increase it with any change to the messages, so that no bank mixes rewrites from two wordings.
PROMPT_VERSION = 1

_REPLY_FORMAT = "Reply with the new response alone."
_PROMPT_FRAGMENTS = ("<prompt>", "<other_response>", _REPLY_FORMAT)


def words_message(requests: Sequence[Request], *, show_scores: bool) -> str:
    """Step 1, for all the requests about one response: which words bear on which attribute?"""
    listed = "\n".join(
        f"{request.attribute}: {request.definition.description}" for request in requests
    )
    return (
        f"{_context(requests[0], show_scores)}\n\nThese are qualities of a response:\n{listed}\n\n"
        "For each quality, find the words in <response> that bear on it. Write one line for each, "
        'in the form "quality: word, word, word". Leave a line empty after the colon if there are '
        "none, and write nothing else."
    )


def parse_words(reply: str, request: Request) -> list[str]:
    """The words that step 1 gave for a request's attribute, if the response really has them."""
    line = rf"^[\W\d]*{re.escape(request.attribute)}[*\"'` ]*:(.*)$"
    found = re.search(line, split_reasoning(reply)[1], re.IGNORECASE | re.MULTILINE)
    words = [word.strip(" \t\r*\"'`“”[].") for word in found[1].split(",")] if found else []
    return [
        word
        for word in dict.fromkeys(words)
        if word and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", request.response, re.IGNORECASE)
    ]


def rewrite_message(request: Request, mode: Mode, words: list[str], *, show_scores: bool) -> str:
    """The message that asks for the rewrite itself."""
    if mode in ("one-step", "random") or request.definition == CONTROL:
        return f"Rewrite this text. {request.instruction}\n\n{request.response.strip()}"
    goal = "worse" if request.side == "chosen" else "better"
    focus = "Change as little as you can."
    if words:
        rule = "Change only" if mode == "only-words" else "Centre your changes on"
        focus = f"{rule} these words: {', '.join(words)}."
    return (
        f"{_context(request, show_scores)}\n\nEdit <response> so that it becomes {goal} than "
        f"<other_response>, by changing its {request.attribute} ({request.definition.description})."
        f" {request.instruction} {focus} {_REPLY_FORMAT}"
    )


def is_echo(text: str, request: Request) -> bool:
    """Whether a reply gives back a part of the message, in place of a rewrite."""
    repeats = text.split() in (prompt_text(request.prompt).split(), request.other.split())
    leaks = (*_PROMPT_FRAGMENTS, request.instruction)
    return bool(text) and (repeats or any(x in text and x not in request.response for x in leaks))


def _context(request: Request, show_scores: bool) -> str:
    winner = "<response>" if request.side == "chosen" else "<other_response>"
    scores = f" It gives <response> {request.score:.3g} and the other {request.other_score:.3g}."
    return (
        f"<prompt>\n{prompt_text(request.prompt).strip()}\n</prompt>\n\n"
        f"<other_response>\n{request.other.strip()}\n</other_response>\n\n"
        f"<response>\n{request.response.strip()}\n</response>\n\n"
        f"A judge of responses to this prompt prefers {winner}.{scores if show_scores else ''}"
    )
