"""Checks of plain arguments, which name the one that is wrong."""

import math
from numbers import Integral, Real
from typing import Any, get_args

from offprints.shared.errors import InputError


def check_positive(**numbers: Any) -> None:
    for name, value in numbers.items():
        if not (isinstance(value, Real) and math.isfinite(value) and float(value) > 0):
            raise InputError(f"`{name}` is {value!r}. Give a finite number above 0.")


def check_count(**counts: Any) -> None:
    for name, value in counts.items():
        if not (isinstance(value, Integral) and int(value) > 0):
            raise InputError(f"`{name}` is {value!r}. Give a whole number above 0.")


def check_choice(name: str, value: object, literal: Any) -> None:
    if value not in get_args(literal):
        raise InputError(f"`{name}` is {value!r}. Give one of {', '.join(get_args(literal))}.")
