"""Checks of arguments, whose errors name the argument and what it takes."""

from numbers import Real
from typing import Any

from offprints.shared.errors import InputError


def fraction(name: str, value: Any, *, zero: bool = False) -> float:
    """The value as a `float`, if it is at most 1 and above 0, or 0 itself where that is allowed."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1 or (value == 0 and not zero):
        wanted = "from 0 to 1" if zero else "above 0 and at most 1"
        raise InputError(f"`{name}` is {value!r:.40}. Give a share {wanted}.")
    return float(value)


def check_version(version: int) -> None:
    """Refuse a state dict from a later release."""
    if version != 1:
        raise InputError(f"This state has version {version}, and only 1 is read. Upgrade xgnncert.")
