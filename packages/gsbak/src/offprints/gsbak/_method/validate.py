"""Checks of the attack's arguments and of the model's scores."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .._math.bases import round_to_8_bits
from .._math.goal import Array, Scores
from .._math.gradient import UNTARGETED_WEIGHTS
from .config import Paper, Problem
from .result import Result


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
    if not isinstance(image, Tensor):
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


def check_classes(problem: Problem, classes: int) -> None:
    """Refuse a goal that makes no sense for a model with this many classes."""
    for name, numbers in (("targets", problem.targets), ("labels", problem.labels)):
        if numbers and numbers[-1] >= classes:
            raise InputError(f"`{name}` holds {numbers[-1]}. The classes are 0 to {classes - 1}.")
    most = classes - (len(problem.labels) if problem.labels and not problem.targets else 1)
    if problem.k > most:
        raise InputError(
            f"`k` is {problem.k}, but only {most} of the {classes} classes can be put on top. "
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


def per_image(count: int, **given: Sequence[Any] | None) -> list[Sequence[Any]]:
    """Each argument as a sequence with an entry for each of `count` images."""
    for name, values in given.items():
        if values is not None and (not hasattr(values, "__len__") or len(values) != count):
            raise InputError(f"`{name}` needs an entry for each of the {count} images.")
    return [[None] * count if values is None else values for values in given.values()]


def check_same_layout(name: str, image: Tensor, first: Tensor) -> None:
    """Refuse an image whose shape, dtype or device differs from the first one's."""
    found, wanted = (f"{tuple(x.shape)}, {x.dtype} on {x.device}" for x in (image, first))
    if found != wanted:
        raise InputError(f"`{name}` is {found}. Like the first image, it must be {wanted}.")


def check_problem(image: Tensor, problem: Problem, paper: Paper | None) -> None:
    """Refuse arguments that do not fit one another or the image."""
    if problem.targets and len(problem.targets) != problem.k:
        count = len(problem.targets)
        raise InputError(f"`k` is {problem.k}, but `targets` lists {count}. Pass k={count}.")
    if problem.eight_bit and image.dtype not in (torch.float32, torch.float64):
        raise InputError(f"`eight_bit` needs float32 or float64, and the image is {image.dtype}.")
    if problem.eight_bit and not torch.allclose(image, round_to_8_bits(image), rtol=0, atol=1e-6):
        raise InputError("`eight_bit` needs an 8-bit image. Pass (image * 255).round() / 255.")
    if paper and not problem.targets:
        for name in ("weights", "approach"):
            if (rule := getattr(paper, name)) not in UNTARGETED_WEIGHTS:
                raise InputError(f"`{name}` is {rule!r}, which needs `targets`.")


def check_start_and_resume(image: Tensor, paper: Paper | None, start: Any, resume: Any) -> None:
    """Refuse a `start` or `resume` that the search cannot use."""
    if start is not None:
        if paper is None:
            raise InputError('`start` is an ablation of the paper\'s search. Pass preset="paper".')
        check_image("start", start)
        check_same_layout("start", start, image)
    if resume is not None and not isinstance(resume, Result):
        raise InputError(f"`resume` is a {type(resume).__name__}. Give `Result.load(path)`.")
