"""The choices that both the library and its command name. Nothing here is slow to import."""

from typing import Any, Literal, get_args

from offprints.shared.errors import InputError, missing_extra

Side = Literal["chosen", "rejected"]
Mode = Literal["two-step", "only-words", "no-words", "one-step", "random"]
Control = Literal["synonyms", "paraphrase", "none"]
Frame = Literal["auto", "chat", "pair", "plain", "response"]
Dtype = Literal["float32", "bfloat16", "float16"]

SIDES: tuple[Side, Side] = ("chosen", "rejected")


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not one of a `Literal`'s."""
    if value not in get_args(choices):
        raise InputError(f"`{name}` is {value!r}. Use one of {', '.join(get_args(choices))}.")


def check_counts(**counts: int | None) -> None:
    """Refuse any count that is given and is below 1."""
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"`{name}` is {count}. Use 1 or more.")


def require(module: str, extra: str) -> None:
    """Stop, with the install command, if an extra is missing."""
    if advice := missing_extra(module, package="rm-contrast", extra=extra):
        raise InputError(advice)
