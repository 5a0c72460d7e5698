"""The choices that both the library and its command name. Nothing here is slow to import."""

import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, Literal

from offprints.shared.errors import InputError

Setting = Literal["editing", "steering"]
Position = Literal["instruction", "message"]
Kind = Literal["side_effect", "inadequate_update"]
Dtype = Literal["float32", "bfloat16", "float16"]

Pair = tuple[str, str]  # (asked, observed)
Labels = Mapping[Pair, int]
Threshold = float | str  # A cosine, or a quantile of all cosines such as "q0.9".
Chat = Callable[[list[str]], list[str]]  # A reply to each message.
OnProgress = Callable[[int, int], None]

SIMILAR, DISSIMILAR = "q0.9", "q0.1"


def tidy(phrase: str) -> str:
    """A phrase with single spaces, in Unicode's composed form."""
    return unicodedata.normalize("NFC", " ".join(phrase.split()))


def fold(phrase: str) -> str:
    """What two spellings of one phrase have in common."""
    return tidy(phrase).casefold()


def distinct(name: str, texts: Any) -> tuple[str, ...]:
    """Texts without outer spaces. There must be some, and none may be empty or repeated."""
    if isinstance(texts, str):
        raise InputError(f"`{name}` is one string. Give a list of them.")
    seen: dict[str, str] = {}
    for index, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"`{name}`, item {index}: {text!r:.40} is no text. Remove it.")
        if fold(text) in seen:
            raise InputError(f"`{name}` holds {text!r:.60} twice. Keep one.")
        seen[fold(text)] = text.strip()
    if not seen:
        raise InputError(f"`{name}` is empty. Give at least one.")
    return tuple(seen.values())
