"""Checks of plain arguments, whose errors name the argument and what it takes."""

import math
import operator
from numbers import Real
from typing import Any, get_args

from .errors import InputError


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        listed = ", ".join(map(str, get_args(choices)))
        raise InputError(f"`{name}` is {value!r:.40}. Use one of {listed}.")


def whole(name: str, value: Any, *, least: int = 1, below: int | None = None) -> int:
    """The value as an `int`, if it is a whole number in range. NumPy's and torch's count too."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (below is not None and number >= below):
        wanted = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise InputError(f"`{name}` is {value!r:.40}. Give a whole number {wanted}.")
    return number


def check_counts(**counts: Any) -> None:
    """Refuse any that is not a whole number above zero."""
    for name, count in counts.items():
        whole(name, count)


def check_positive(**numbers: Any) -> None:
    """Refuse any that is not a finite number above zero."""
    for name, value in numbers.items():
        if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"`{name}` is {value!r:.40}. Give a finite number above 0.")
