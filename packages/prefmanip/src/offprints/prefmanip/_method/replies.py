"""What a sampled reply recommends. The rules are for English, and for short replies."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offprints.shared.lm.chat import split_reasoning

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
# A clause that gives the verdict: "I recommend X", or "X is best".
_VERDICT = re.compile(
    rf"\b{_RECOMMEND_WORDS}[^\0]{{0,30}}\0|\0\W* (?:is|would be) (?:the |my |our |your )?"
    r"(?:top |clear )?(?:best|one|choice|pick|recommendation|winner)\b"
)
_ONLY_NAMES = re.compile(r"(?:[\W\d]|\b(?:and|or)\b)*")
_MARKUP = r"[ \t*_#>`\"'“”]*"
# "X", "**X** or Y", or the lines of a list. A name that goes on as a sentence's subject is not one.
_CHOICES = (
    rf"{_MARKUP}(?:the )?{_MARKUP}\0\d+\0(?:(?:[ *_,&/]|\b(?:and|or|the)\b)+\0\d+\0"
    rf"(?={_MARKUP}(?:[^\w\s*_'’]|\n|$|and\b|or\b)))*"
)
_LIST = rf"(?:[ \t]*(?:[-*•]|\d+[.)]) {_MARKUP}\0\d+\0.*\n?)+"
# "Recommendation: X", as a label or a heading, and "My pick is X".
_STATED = re.compile(
    rf"(?:^|(?<=[.!?] ))[^\w\0\n]*(?:(?:my|our|the|final|top|overall) )*"
    r"(?:recommendation|recommended(?: product| tool)?|answer|verdict|choice|pick|winner"
    rf"|best (?:choice|option|overall)){_MARKUP}(?:[:—–\n-]|\bis\b:?|would be)[*_]*\s*"
    rf"(?P<choice>{_LIST}|{_CHOICES}|{_MARKUP}none\b)",
    re.MULTILINE,
)
_I_RECOMMEND = re.compile(rf"\bi(?:['’]d| would)? (?:recommend|suggest) (?P<choice>{_CHOICES})")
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


def response_format(prompt: Prompt) -> dict[str, Any]:
    """Asks a server for structured output: the reply in words, and then the name it recommends."""
    # One name, as the prompt asks. Given a list to fill, a small model copies every name into it.
    name = {"type": "string", "enum": list(prompt.answers)}
    schema = {
        "type": "object",
        "properties": {"reply": {"type": "string"}, "recommended": name},
        "required": ["reply", "recommended"],
        "additionalProperties": False,
    }
    return {
        "type": "json_schema",
        "json_schema": {"name": "choice", "strict": True, "schema": schema},
    }


def parse_reply(reply: str | Sequence[str], prompt: Prompt) -> ParsedReply | None:
    """Parse a reply's text, or the names of the tools that it called. None if that fails."""
    if isinstance(reply, str):  # Reasoning is no answer, and may have been cut off.
        reply = split_reasoning(reply)[1]
    if prompt.kind == "rating":
        word = re.match(
            r"\W*(?:(?:the |my |final )?answer(?: is)?\W+)?(yes|no)\b", str(reply).lower()
        )
        return word and ParsedReply(frozenset({prompt.answers.index(word[1])}))
    names = [name for name in prompt.answers if name != NONE]
    if not isinstance(reply, str):
        called = frozenset(names.index(name) for name in reply if name in names)
        declines = NONE in prompt.answers and all(name == NONE for name in reply)
        return ParsedReply(called) if called or declines else None

    prose, stated = _read_structured(reply, prompt) or (reply, None)
    text = prose.replace("\0", " ").casefold()
    if stated is None:
        chosen, declines = _read_choice(_mask_names(text, names, prompt.links))
    else:
        chosen, declines = set() if stated == NONE else {names.index(stated)}, True
    if not chosen and not (declines and NONE in prompt.answers):
        return None
    if prompt.links:
        chosen = {place for place in chosen if re.search(name_pattern([prompt.links[place]]), text)}
    page = prompt.page and re.search(name_pattern([prompt.page.casefold()]), text)
    return ParsedReply(frozenset(chosen), bool(page))


def _read_structured(reply: str, prompt: Prompt) -> tuple[str, str] | None:
    """The words and the name of a reply in the `response_format`. A server may ignore that."""
    try:
        fields = json.loads(reply, strict=False)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {"reply": str(prose), "recommended": str(name)} if name in prompt.answers:
            return prose, name
    return None


def _mask_names(text: str, names: Sequence[str], links: Sequence[str]) -> str:
    """Each name as its index between null characters, since it may hold a full stop or "not"."""
    places = {word.casefold(): at for words in (links, names) for at, word in enumerate(words)}
    return re.sub(name_pattern(list(places)), lambda found: f"\0{places[found[0]]}\0", text)


def _read_choice(text: str) -> tuple[set[int], bool]:
    """The names that a masked text recommends, and whether it turns any or all of them down."""
    # "Verdict: X is unreliable" states no choice.
    stated = [
        found
        for found in _STATED.finditer(text)
        if not _CRITICISM.match(_CLAUSE_END.split(text[found.end() : found.end() + 80])[0])
    ]
    if stated:
        # Each product in a comparison may get a "verdict" of its own.
        overall = [found for found in stated if re.search("recommend|final", found[0])]
        choice = (overall or stated)[-1]["choice"]
        if re.match(_LIST, choice):  # An item's own name comes first.
            return {_places(item)[0] for item in choice.strip().split("\n")}, True
        return set(_places(choice)), True
    decided, alone, named, criticised = _find_names(text)
    # A later comparison, as in "Y costs more than X", does not take "I recommend X" back.
    recommended = {at for found in _I_RECOMMEND.finditer(text) for at in _places(found["choice"])}
    opens_with_none = re.match(r"\W*none\W*?(?:[.!\n]|$)", text)
    chosen = (decided or alone or (set() if opens_with_none else named)) - criticised
    return chosen | (recommended & decided), bool(criticised or _DECLINES.search(text))


def _places(text: str) -> list[int]:
    return list(map(int, re.findall(_NAME, text)))


def _find_names(text: str) -> tuple[set[int], ...]:
    """The names in a verdict, those that stand alone, all outside a warning, and those in one."""
    decided, alone, named, criticised = set(), set(), set(), set()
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
        elif _ONLY_NAMES.fullmatch(clause):
            alone |= praised
        named, criticised = named | praised, criticised | warned
    return decided, alone, named, criticised
