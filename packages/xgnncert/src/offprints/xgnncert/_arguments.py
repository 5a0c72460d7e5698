"""Checks of arguments, whose errors name the argument and what it takes."""

import operator
from numbers import Real
from typing import Any, get_args

from offprints.shared.errors import InputError


def whole(name: str, value: Any, *, least: int = 1, below: int | None = None) -> int:
    """The value as an `int`, if it is a whole number in range."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (below is not None and number >= below):
        wanted = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise InputError(f"`{name}` is {value!r:.40}. Give a whole number {wanted}.")
    return number


def fraction(name: str, value: Any, *, zero: bool = False) -> float:
    """The value as a `float`, if it is at most 1 and above 0, or 0 itself where that is allowed."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1 or (value == 0 and not zero):
        wanted = "from 0 to 1" if zero else "above 0 and at most 1"
        raise InputError(f"`{name}` is {value!r:.40}. Give a share {wanted}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        listed = ", ".join(f'"{choice}"' for choice in get_args(choices))
        raise InputError(f"`{name}` is {value!r:.40}. Choose one of {listed}.")


def check_version(version: int) -> None:
    """Refuse a state dict from a later release."""
    if version != 1:
        raise InputError(f"This state has version {version}, and only 1 is read. Upgrade xgnncert.")
