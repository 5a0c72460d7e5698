"""Checks of the arguments that `check`, `audit` and `export` share."""

import itertools
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.validate import check_float, check_positive

from .._math.forest import Forest
from .._math.question import DifferenceQuestion, Question


def make_question(
    forest: Forest,
    gap: float,
    threshold: float,
    classes: Sequence[Any] | None,
    difference: float | None = None,
) -> Question:
    """The question that these arguments of `check` ask, if they are valid."""
    labels = forest.classes
    if not labels:
        if difference is None or gap or threshold != 0.5 or classes is not None:
            raise InputError(
                "The model is a regressor. Give `difference`, the least change of its prediction "
                "that counts, and no `gap`, `threshold` or `classes`."
            )
        check_positive(difference=difference)
        return DifferenceQuestion(forest, float(difference), threshold, ())
    if difference is not None:
        raise InputError("`difference` is for a regressor. For this classifier, give `gap`.")
    if threshold == 0.5 != forest.threshold:
        raise InputError(f"The model decides at {forest.threshold:g}. Give that as `threshold`.")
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
