"""Checks of plain arguments, whose errors name the argument and what it takes."""

import math
import operator
from contextlib import suppress
from numbers import Real
from typing import Any, get_args

from .errors import InputError


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        listed = ", ".join(map(str, get_args(choices)))
        raise InputError(f"`{name}` is {value!r:.40}. Use one of {listed}.")


def check_int(name: str, value: Any, *, least: int = 1, below: int | None = None) -> int:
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
        check_int(name, count)


def check_float(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> float:
    """The value as a `float`, if it is a finite number within the given bounds."""
    number = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
    bounds = [
        (words, limit, holds)
        for words, limit, holds in (
            ("above", above, operator.gt),
            ("of at least", least, operator.ge),
            ("below", below, operator.lt),
            ("of at most", most, operator.le),
        )
        if limit is not None
    ]
    if not (math.isfinite(number) and all(holds(number, limit) for _, limit, holds in bounds)):
        wanted = " and".join(f" {words} {limit:g}" for words, limit, _ in bounds)
        raise InputError(f"`{name}` is {value!r:.40}. Give a finite number{wanted}.")
    return number


def check_positive(**numbers: Any) -> None:
    """Refuse any that is not a finite number above zero."""
    for name, value in numbers.items():
        check_float(name, value, above=0)


def check_limit(name: str, value: float, most: float) -> None:
    """Refuse a size far beyond any real use, which would hang or exhaust the memory."""
    if value > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}. Lower it.")
