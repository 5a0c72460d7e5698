"""The names of heads, ablations and scores. This imports no torch, so `--help` can use it."""

from collections.abc import Callable, Iterable
from typing import Literal

Head = tuple[int, int]
Mode = Literal["uniform", "scale"]
Score = Literal["kl", "specificity", "appearances", "margin", "angle", "feature_angle"]
Progress = Callable[[int, int], None]


def label(heads: Iterable[Head]) -> str:
    """Heads as layer.head, such as "4.5 3.6"."""
    return " ".join(f"{layer}.{head}" for layer, head in heads)
