"""The choices that both the library and its command name. Nothing here is slow to import."""

import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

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


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not one of a `Literal`'s."""
    if value not in get_args(choices):
        raise InputError(f"`{name}` is {value!r}. Use one of {', '.join(get_args(choices))}.")


def check_counts(least: int = 1, **counts: int) -> None:
    """Refuse what is no whole number, or too small a one."""
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < least:
            raise InputError(f"`{name}` is {count!r}. Use a whole number, {least} or more.")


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
