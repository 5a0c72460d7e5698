"""Phrases and pairs of them, and how their spellings are matched across files and sources."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from offprints.shared.errors import InputError

Pair = tuple[str, str]  # (asked, observed)
Labels = Mapping[Pair, int]

_ENDINGS = ("ly", "ally", "ness", "ity", "er", "est")
# Thai, Lao, Japanese and Chinese have no spaces, so a word may start or end at any character.
_UNSPACED = "[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
BESIDE_UNSPACED = f"(?<={_UNSPACED})|(?={_UNSPACED})"


def normalize_phrase(phrase: str) -> str:
    """A phrase with single spaces, in Unicode's composed form."""
    return unicodedata.normalize("NFC", " ".join(phrase.split()))


def phrase_key(phrase: str) -> str:
    """What phrases are compared by: it ignores case, spacing and Unicode composition."""
    return normalize_phrase(phrase).casefold()


def check_texts(name: str, texts: Any) -> tuple[str, ...]:
    """Texts without outer spaces. There must be some, and none may be empty or repeated."""
    if isinstance(texts, str):
        raise InputError(f"`{name}` is one string. Give a list of them.")
    seen: dict[str, str] = {}
    for index, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"`{name}`, item {index}: {text!r:.40} is no text. Remove it.")
        if phrase_key(text) in seen:
            raise InputError(f"`{name}` holds {text!r:.60} twice. Keep one.")
        seen[phrase_key(text)] = text.strip()
    if not seen:
        raise InputError(f"`{name}` is empty. Give at least one.")
    return tuple(seen.values())


def mask_phrase(text: str, phrase: str) -> str:
    """The text without the phrase and its plain English inflections, such as "sadly" for "sad"."""
    # "Wittier", "ruder" and "sadder" change the stem.
    stems = {phrase, re.sub(r"y$", "i", phrase), phrase.removesuffix("e"), phrase + phrase[-1]}
    forms = {phrase, *(stem + ending for stem in stems for ending in _ENDINGS)}
    forms.add(re.sub(r"le$", "ly", phrase))
    pattern = "|".join(map(re.escape, sorted(map(normalize_phrase, forms))))
    whole = rf"(?:(?<!\w)|{BESIDE_UNSPACED})(?:{pattern})(?:(?!\w)|{BESIDE_UNSPACED})"
    return normalize_phrase(re.sub(whole, " ", normalize_phrase(text), flags=re.IGNORECASE))
