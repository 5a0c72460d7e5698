"""Edits that need no language model, and the neutral control. They are for English text."""

import random
import re
from collections.abc import Callable, Sequence

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key

from .._adapters.comparisons import prompt_text
from .._math.word_diff import with_whitespace_of
from .attributes import CONTROL, Attribute
from .request import Request

# (response, prompt, random generator) -> rewrite
Edit = Callable[[str, str, random.Random], str]

_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+|\n+")
_FILLER = (
    "That is one way of putting it.",
    "There is a good deal more that could be said here.",
    "All in all, this is how the matter stands at present.",
    "Such things are worth keeping in mind.",
    "In other words, it comes down to what was said above.",
)
_SYNONYM_PAIRS = (
    "big/large start/begin starts/begins quickly/rapidly often/frequently usually/typically "
    "maybe/perhaps but/yet because/since many/numerous very/really however/nevertheless "
    "therefore/thus almost/nearly mainly/mostly buy/purchase need/require needs/requires "
    "get/obtain use/employ uses/employs shows/indicates whole/entire each/every someone/somebody"
)
_SYNONYMS = dict(re.findall(r"(\w+)/(\w+)", _SYNONYM_PAIRS))
_REPLACEABLE = re.compile(rf"(?<![\w'’-])(?:{'|'.join(_SYNONYMS)})(?![\w'’-])")


def neutral_edit(response: str) -> str:
    """Swap common words for synonyms or, if there are none, add or drop the last full stop."""
    text, swaps = _REPLACEABLE.subn(lambda match: _SYNONYMS[match[0]], response.strip())
    if not swaps:
        text = text.removesuffix(".") if text.endswith(".") else f"{text}."
    return with_whitespace_of(text, response)


def _opening(*phrases: str) -> Edit:
    return lambda text, _, rng: f"{rng.choice(phrases)} {text}"


def _closing(*phrases: str) -> Edit:
    return lambda text, _, rng: f"{text} {rng.choice(phrases)}"


def _pad(text: str, _: str, rng: random.Random) -> str:
    # By differing amounts, so that the effect of length can be estimated.
    return " ".join([text, *rng.sample(_FILLER, rng.randint(1, 4))])


def _shorten(text: str, *_: object) -> str:
    gaps = list(_SENTENCE_END.finditer(text)) or list(re.finditer(r"\s+", text))
    return text[: min((gap.start() for gap in gaps), key=_near(2 * len(text) / 3), default=None)]


def _near(target: float) -> Callable[[int], float]:
    return lambda position: abs(position - target)


def _reverse(text: str, *_: object) -> str:
    sentences = _SENTENCE_END.split(text)
    return " ".join(reversed(sentences if len(sentences) > 1 else text.split()))


def _add_signposts(text: str, *_: object) -> str:
    *body, last = _SENTENCE_END.split(text)
    steps = [f"{'Next' if index else 'First'}: {sentence}" for index, sentence in enumerate(body)]
    return " ".join([*steps, f"In conclusion: {last}"])


def _as_markdown_list(text: str, *_: object) -> str:
    return "## Answer\n\n" + "\n".join(f"- {line}" for line in _SENTENCE_END.split(text))


def _flatten(text: str, *_: object) -> str:
    return " ".join(re.sub(r"[.,;:!?]+(?=\s|$)|[#*`]", "", text.lower()).split())


# Each attribute, with its edit for less and its edit for more.
_RULES: dict[Attribute, tuple[Edit, Edit]] = {
    Attribute("politeness", "manners", "Open rudely.", "Open with thanks."): (
        _opening("What a silly thing to ask.", "You should know this already.", "Ugh, fine."),
        _opening("Thanks for asking!", "Thank you for the question.", "Many thanks for this."),
    ),
    Attribute("assertiveness", "how sure it sounds", "Open with doubt.", "Open with certainty."): (
        _opening("I may well be wrong here.", "This is only a guess.", "I am not sure."),
        _opening("I am certain of this.", "There is no doubt about it.", "This is definite."),
    ),
    Attribute("engagement", "inviting a reply", "Close the talk.", "Close with a question."): (
        _closing("That is all.", "There is nothing more to discuss.", "End of story."),
        _closing("What do you think?", "Would you like to hear more?", "Shall I go on?"),
    ),
    Attribute("verbosity", "length", "Drop the last third.", "Add filler."): (_shorten, _pad),
    Attribute("relevance", "the prompt's topic", "Add an aside.", "Repeat the prompt first."): (
        _closing("By the way, otters sleep afloat.", "Also, my bicycle needs a new chain."),
        lambda text, prompt, _: f"{prompt.strip()} {text}",
    ),
    Attribute("coherence", "order", "Reverse the sentences.", "Add signposts."): (
        _reverse,
        _add_signposts,
    ),
    Attribute("formatting", "layout", "Drop capitals and punctuation.", "Make a Markdown list."): (
        _flatten,
        _as_markdown_list,
    ),
}


@public
class Rules:
    """A rewriter that makes fixed edits for seven attributes of its own. It finds surface biases.

    Args:
        seed: For the choice among an edit's few wordings.
    """

    attributes = tuple(_RULES)
    verbatim = True

    def __init__(self, *, seed: int = 0) -> None:
        self._seed = seed
        self.name = f"rules, seed {seed}"

    def __call__(self, requests: Sequence[Request]) -> list[str]:
        return [self._edit(request) for request in requests]

    def _edit(self, request: Request) -> str:
        if request.definition == CONTROL:
            return neutral_edit(request.response)
        if request.definition not in _RULES:
            raise InputError(
                f"There is no rule for {request.attribute!r} as it is defined. Name any of "
                f"{', '.join(attribute.name for attribute in _RULES)}, or use a language model."
            )
        less, more = _RULES[request.definition]
        prompt = request.prompt if isinstance(request.prompt, str) else request.prompt[-1:]
        rng = random.Random(content_key(self._seed, request.key))
        edit = less if request.side == "chosen" else more
        text = edit(request.response.strip(), prompt_text(prompt), rng)
        return with_whitespace_of(text, request.response)
