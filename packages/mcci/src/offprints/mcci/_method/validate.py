"""Checks of images, labels and options, whose errors say what arrived and what is needed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError


def as_images(images: Any) -> Tensor:
    """Raw pixels of shape `(n, channels, height, width)`: uint8, or floats from 0 to 1."""
    images = _tensor("images", images)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.numel():
        raise InputError(
            f"The images have shape {tuple(images.shape)}. Give (n, channels, height, width), with "
            "n above 0 and 1 or 3 channels. `.permute(0, 3, 1, 2)` moves channels that come last."
        )
    if images.dtype != torch.uint8:
        low, high = images.min().item(), images.max().item()
        # Bicubic resizing overshoots a little.
        if not (images.is_floating_point() and -0.2 <= low <= high <= 1.2):
            raise InputError(
                f"The images are {images.dtype} from {low:.3g} to {high:.3g}. Give raw pixels, as "
                "uint8 or as floats from 0 to 1, and leave normalising to MCCI's `mean` and `std`."
            )
    return images.contiguous()


def as_bytes(images: Tensor) -> Tensor:
    """Checked images, rounded to 8 bits."""
    return (
        images if images.dtype == torch.uint8 else (images.float().clamp(0, 1) * 255).round().byte()
    )


def as_labels(
    labels: Any, *, name: str = "labels", count: int | None = None, classes: int | None = None
) -> Tensor:
    """Class numbers on the CPU, if there are `count` of them and all are below `classes`."""
    labels = _tensor(name, labels).cpu()
    if labels.ndim != 1 or labels.is_floating_point() or count not in (None, len(labels)):
        raise InputError(
            f"`{name}` is {labels.dtype} of shape {tuple(labels.shape)}. Give one class number for "
            f"each image, shape ({count or 'n'},)."
        )
    labels = labels.long()
    if len(wrong := labels[(labels < 0) | (labels >= (classes or 2**62))]):
        last = f" to {classes - 1}" if classes else ""
        raise InputError(f"`{name}` holds {int(wrong[0])}. Number the classes from 0{last}.")
    return labels


def check_two_classes(labels: Tensor) -> None:
    """Refuse labels that are all the same."""
    if len(labels.unique()) < 2:
        raise InputError("All the images have one label. Give images of at least two classes.")


def _tensor(name: str, value: Any) -> Tensor:
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(value)
        return torch.as_tensor(
            np.require(value, requirements=["C", "W"]) if isinstance(value, np.ndarray) else value
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"`{name}` is a {type(value).__name__} that makes no tensor. Give one tensor or array."
        ) from error
