"""Checks of arguments, whose errors name the argument and what it takes."""

import math
import operator
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from offprints.shared.errors import InputError

from ._goal import Array, Scores

if TYPE_CHECKING:
    from ._ledger import Terms


def positive(name: str, value: Any, *, zero: bool = False) -> float:
    """The value as a `float`, if it is finite and above 0, or 0 itself where that is allowed."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (value or zero):
        raise InputError(f"`{name}` is {value!r:.40}. Give a number above 0{', or 0' * zero}.")
    return float(value)


def class_list(name: str, value: Any) -> tuple[int, ...] | None:
    """Distinct class numbers, in order."""
    if value is None:
        return None
    try:
        items = list(value.tolist() if hasattr(value, "tolist") else value)
        numbers = sorted(operator.index(item) for item in items if not isinstance(item, bool))
    except TypeError:
        items = numbers = []
    if not numbers or numbers[0] < 0 or len(set(numbers)) < len(items):
        raise InputError(
            f"`{name}` is {value!r:.60}. Give a list of distinct class numbers, such as [3, 7]."
        )
    return tuple(numbers)


def check_image(name: str, image: Any) -> None:
    """Refuse all but a float tensor of shape (C, H, W) in [0, 1]."""
    if not isinstance(image, torch.Tensor):
        raise InputError(f"`{name}` is a {type(image).__name__}. Give a (C, H, W) tensor.")
    if image.ndim != 3 or not image.numel():
        raise InputError(
            f"`{name}` has shape {tuple(image.shape)}. Give one image of shape (C, H, W); "
            "`attack_batch` takes several."
        )
    if not image.is_floating_point():
        raise InputError(f"`{name}` has dtype {image.dtype}. Give floats in [0, 1]: image / 255.")
    if not ((image >= 0) & (image <= 1)).all():
        raise InputError(
            f"`{name}` has values from {image.min():.3g} to {image.max():.3g}. Give pixels in "
            "[0, 1], and normalise them inside the model."
        )


def check_classes(terms: "Terms", classes: int) -> None:
    """Refuse a goal that makes no sense for a model with this many classes."""
    if classes == 1:
        raise InputError(
            "The model gives one score. For a binary logit z, return torch.cat([0 * z, z], dim=1)."
        )
    for name, numbers in (("targets", terms.targets), ("labels", terms.labels)):
        if numbers and numbers[-1] >= classes:
            raise InputError(f"`{name}` holds {numbers[-1]}. The classes are 0 to {classes - 1}.")
    most = classes - (len(terms.labels) if terms.labels and not terms.targets else 1)
    if terms.k > most:
        raise InputError(
            f"`k` is {terms.k}, but only {most} of the {classes} classes can be put on top. "
            "Give a smaller `k`, or fewer `labels`."
        )


def check_scores(scores: Array, kind: Scores) -> None:
    """Refuse logits that were announced as something else."""
    outside = np.isfinite(scores) & ((scores < 0) | (scores > 1))
    if kind != "logits" and outside.any():
        raise InputError(
            f"`scores` is {kind!r}, but the model gave {scores[outside][0]:.3g}, outside [0, 1]. "
            'For logits or log-probabilities, pass scores="logits".'
        )
