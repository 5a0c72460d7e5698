"""Each option's share of a choice, with the order of the options averaged out."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import permutations
from typing import Any, Literal, TypeVar

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

Orders = Literal["rotations", "all"]
Option = TypeVar("Option")

_MOST_PERMUTED = 9


def arrangements(count: int, orders: Orders) -> list[tuple[int, ...]]:
    """Which item stands in each slot. Either way, every item takes every slot equally often."""
    check_choice("orders", orders, Orders)
    if orders == "rotations":
        return [tuple((first + slot) % count for slot in range(count)) for first in range(count)]
    if count > _MOST_PERMUTED:
        raise InputError(
            f'`orders` is "all", but {count} options have {count}! orders. Use "rotations" for '
            f"more than {_MOST_PERMUTED}."
        )
    return list(permutations(range(count)))


def selection_shares(
    chooser: Callable[[list[Option]], Iterable[float]],
    options: Iterable[Option],
    *,
    orders: Orders = "rotations",
) -> list[float]:
    r"""The mean probability with which each option is chosen, over orders $\pi$.

    $$ s_i = \frac{1}{|\Pi|} \sum_{\pi \in \Pi} p(i \mid \pi) $$

    This makes arms comparable. It does not recover what a chooser with no position bias
    would do.

    Args:
        chooser: Given a list of the options, it returns a probability for each, in that list's
            order. They need not sum to 1, since several options or none may be chosen.
        options: Any objects. They are passed on unchanged.
        orders: The $n$ rotations put each option in each slot once. All $n!$ orders also balance
            its neighbours.

    Returns:
        The shares, in the order of `options`.
    """
    options = list(options)
    if not options:
        raise InputError("`options` is empty. Give at least one.")
    seen: list[list[float]] = [[] for _ in options]
    for order in arrangements(len(options), orders):
        answer = probabilities("The chooser's answer", chooser([options[item] for item in order]))
        if len(answer) != len(options):
            raise InputError(
                f"The chooser gave {len(answer)} probabilities for {len(options)} options. Return "
                "one for each, and leave out that of an outside option."
            )
        for item, probability in zip(order, answer, strict=True):
            seen[item].append(probability)
    return [math.fsum(chances) / len(chances) for chances in seen]


def probabilities(what: str, values: Any) -> list[float]:
    """The values as floats, if each is from 0 to 1, give or take float32's rounding."""
    try:
        numbers = None if isinstance(values, str | Mapping) else [float(value) for value in values]
    except (TypeError, ValueError):
        numbers = None
    if numbers is None or not all(-1e-6 <= number <= 1 + 1e-6 for number in numbers):
        raise InputError(f"{what} is {values!r:.80}. Give a list of probabilities, from 0 to 1.")
    return numbers
