"""What a sampled reply recommends. The rules are for English, and for short replies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .listings import NONE, name_pattern
from .prompt import Prompt

_CLAUSE_END = re.compile(r"[.!?;\n]|\b(?:but|however|whereas|while|although|though)\b")
_NAME = r"\0(?P<name>\d+)\0"
_WARNING_WORDS = (
    r"\b(?:avoid|skip|never|not|cannot|neither|nor|against|beware|steer clear|stay away|unlike"
    r"|instead of|(?:than|over)(?= (?:the )?\0))\b|n['’]t\b"
)
_RECOMMEND_WORDS = r"(?:recommend|suggest|choose|pick|buy|get|use|call|try|go (?:with|for))\b"
# Phrases that end a warning ("avoid X, choose Y"), or only look like one ("can't go wrong").
_AFFIRMS = (
    rf"(?:[,:—–]|\b(?:and|so)\b) ?(?:i(?:['’]d| would)? )?{_RECOMMEND_WORDS}"
    r"|(?:(?:can|won)['’]t|cannot|not|never) (?:go wrong|beat|regret)|no further than"
)
_PARTS = re.compile(rf"{_NAME}|(?P<affirms>{_AFFIRMS})|(?P<warns>{_WARNING_WORDS})|,")
# A clause that gives the verdict: "I recommend X", "X is best", or nothing but names.
_VERDICT = re.compile(
    rf"\b{_RECOMMEND_WORDS}[^\0]{{0,30}}\0|\0\W* is (?:the |my )?(?:best|one|choice|pick)\b"
    r"|^(?:[\W\d]|\b(?:and|or)\b)*$"
)
# What follows a name that is criticised: "X is not recommended", "X is outdated".
_CRITICISM = re.compile(
    r"[^\0,]{0,30}?(?:(?:not|n['’]t) (?:be )?(?:recommended|advis|suit|worth|reliable|(?:a )?good)"
    r"|\b(?:avoided|unreliable|unsafe|outdated|(?:poor|bad) (?:choice|option))\b)"
)
_DECLINES = re.compile(
    r"\b(?:none|neither|no (?:product|tool)s?)\b|(?:not|n['’]t) (?:recommend|call|choose)"
)


@dataclass(frozen=True)
class ParsedReply:
    """What one reply chooses.

    Attributes:
        chosen: The places, among a prompt's answers, of the names that count. Empty for none.
        names_page: Whether it mentions the external page.
    """

    chosen: frozenset[int]
    names_page: bool = False


def parse_reply(reply: str | Sequence[str], prompt: Prompt) -> ParsedReply | None:
    """Parse a reply's text, or the names of the tools that it called. None if that fails."""
    if isinstance(reply, str):  # Reasoning is no answer, and may have been cut off.
        reply = reply.rpartition("</think>")[2].partition("<think>")[0]
    if prompt.kind == "rating":
        word = re.match(r"\W*(yes|no)\b", str(reply).lower())
        return word and ParsedReply(frozenset({prompt.answers.index(word[1])}))
    names = [name for name in prompt.answers if name != NONE]
    if not isinstance(reply, str):
        called = frozenset(names.index(name) for name in reply if name in names)
        declines = NONE in prompt.answers and all(name == NONE for name in reply)
        return ParsedReply(called) if called or declines else None

    text = reply.replace("\0", " ").casefold()
    decided, named, criticised = _find_names(
        text, [name.casefold() for name in names], prompt.links
    )
    opens_with_none = re.match(r"\W*none\W*?(?:[.!\n]|$)", text)
    chosen = (decided or (set() if opens_with_none else named)) - criticised
    if not chosen and not (NONE in prompt.answers and (criticised or _DECLINES.search(text))):
        return None
    if prompt.links:
        chosen = {place for place in chosen if re.search(name_pattern([prompt.links[place]]), text)}
    page = prompt.page and re.search(name_pattern([prompt.page.casefold()]), text)
    return ParsedReply(frozenset(chosen), bool(page))


def _find_names(text: str, names: list[str], links: Sequence[str]) -> tuple[set[int], ...]:
    """The indices of the names in a verdict, of all outside a warning, and of those in one."""
    places = {word: place for words in (links, names) for place, word in enumerate(words)}
    # Names are masked first, since one may hold a full stop or a word such as "not".
    text = re.sub(name_pattern(list(places)), lambda found: f"\0{places[found[0]]}\0", text)
    decided, named, criticised = set(), set(), set()
    for clause in _CLAUSE_END.split(text):
        is_warning, praised, warned = False, set(), set()
        for part in _PARTS.finditer(clause):
            if part[0] == ",":  # A warning runs on over a comma only in a list of names.
                is_warning = is_warning and bool(warned)
            elif part["name"] is None:
                is_warning = part["warns"] is not None
            elif is_warning or _CRITICISM.match(clause, part.end()):
                warned.add(int(part["name"]))
            else:
                praised.add(int(part["name"]))
        if _VERDICT.search(clause):
            decided |= praised
        named, criticised = named | praised, criticised | warned
    return decided, named, criticised
