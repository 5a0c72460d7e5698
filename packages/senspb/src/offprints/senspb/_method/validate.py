"""Checks of the arguments that `check`, `audit` and `export` share."""

import itertools
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.validate import check_float

from .._math.forest import Forest
from .._math.question import Question


def make_question(
    forest: Forest, gap: float, threshold: float, classes: Sequence[Any] | None
) -> Question:
    """The question that these arguments of `check` ask, if they are valid."""
    labels = forest.classes
    check_float("threshold", threshold, above=0, below=1)
    if len(labels) > 2 and threshold != 0.5:
        raise InputError(f"With {len(labels)} classes the likeliest wins. Leave out `threshold`.")
    most = round(min(threshold, 1 - threshold), 12)
    if not 0 <= gap < most:
        raise InputError(
            f"`gap` is {gap}, and a probability must fit on both sides of the threshold "
            f"{threshold:g}. Give a gap from 0 to under {most:g}."
        )
    indices = list(range(len(labels)))
    if classes is not None:
        indices = [at for at in indices if labels[at] in classes or str(labels[at]) in classes]
        if len(classes) != 2 or len(indices) != 2:
            raise InputError(f"`classes` is {classes!r}. Give two of {labels!r:.100}.")
    return Question(forest, float(gap), float(threshold), tuple(itertools.combinations(indices, 2)))


def check_timeout(timeout: float) -> None:
    """Refuse a time limit that is not positive. Unlike other numbers, it may be infinite."""
    if timeout is None or not timeout > 0:
        raise InputError(f"`timeout` is {timeout}. Give a positive number of seconds, or inf.")
