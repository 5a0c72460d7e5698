"""The words that every floor shares. Nothing heavy is imported here."""

from collections.abc import Callable, Iterable
from typing import Literal

from offprints.shared.errors import InputError

Head = tuple[int, int]
Mode = Literal["uniform", "scale"]
Score = Literal["kl", "specificity", "appearances", "margin", "angle", "feature_angle"]
Progress = Callable[[int, int], None]


def label(heads: Iterable[Head]) -> str:
    """Heads as layer.head, such as "4.5 3.6"."""
    return " ".join(f"{layer}.{head}" for layer, head in heads)


def check_count(name: str, value: int, *, most: int, of: str) -> None:
    """Refuse a count outside 1 to `most`."""
    if not 1 <= value <= most:
        raise InputError(f"`{name}` is {value}. It must be from 1 to {most}, the number of {of}.")
