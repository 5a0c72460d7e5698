"""Training images and labels, from tensors or from wherever a user keeps them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.image_sets import ImageSet, number_classes, open_images
from offprints.shared.validate import check_int

from .._adapters.images import LabelledImages, decode, warn_left_out
from .config import LONGEST_SIDE, MOST_CLASSES
from .validate import as_bytes, as_images, as_labels

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read_images(
    source: Any, *, image_size: int | None = None, skip_broken: bool = False
) -> LabelledImages:
    """Decode labelled images once, for `find_suspects`, `fit` and `self_test`.

    Args:
        source: A folder with a subfolder for each class; Parquet with embedded images; a table of
            paths and labels; a Hugging Face `Dataset`; a torchvision `ImageFolder`; or a list of
            pairs of an image and its label. Labels are names or numbers.
        image_size: The side to which images are squeezed. By default their usual one, up to 224.
        skip_broken: Leave out images that cannot be read, with a warning.
    """
    if image_size is not None:
        check_int("image_size", image_size, least=8, below=LONGEST_SIDE + 1)
    shape = (3, image_size, image_size) if image_size else None
    return read_labelled(open_images(source), shape, skip_broken=skip_broken)


def read_labelled(images: ImageSet, shape: Sequence[int] | None, **options: Any) -> LabelledImages:
    """Check the labels, and then decode the images. `options` are those of `decode`."""
    unlabelled = [n for n, label in enumerate(images.labels) if label is None]
    if len(unlabelled) == len(images):
        raise InputError(
            f"No image has a label, and the first is {images.rows[0].where}. Give a folder with a "
            "subfolder for each class, or a table with a column 'label'."
        )
    # These lie beside the classes' subfolders. A table's row without a label is an error.
    loose = {n for n in unlabelled if Path(images.rows[n].where).is_file()}
    left_out = [images.rows[n].where for n in sorted(loose)]
    images = images.select([n for n in range(len(images)) if n not in loose])
    classes, numbers = _numbered(images.labels, images.class_names, lambda n: images.rows[n].where)
    if {name.lower() for name in classes} <= _SPLITS:
        raise InputError(
            f"The folders or labels {', '.join(classes)} look like splits and not classes. Give "
            "the folder that holds the training classes."
        )
    if len(set(numbers)) < 2:
        raise InputError(
            f"All the images have the label {classes[numbers[0]]!r}. Give at least two classes, as "
            "a folder with a subfolder for each class does."
        )
    kept, pixels, corners = decode(images, shape, **options)
    warn_left_out(images.left_out, "are no images")
    warn_left_out(left_out, "are in no class's folder")
    names = [images.names[index] for index in kept]
    return LabelledImages(names, pixels, torch.tensor(numbers)[kept], classes, corners)


def training_set(images: Any, labels: Any, shape: Sequence[int] | None = None) -> LabelledImages:
    """What a user gave as `images` and `labels`. Files are decoded to `shape`."""
    if _is_pixels(images):
        if labels is None:
            raise InputError("Pixels come without labels. Give `labels`, one for each image.")
        data = LabelledImages([], as_bytes(as_images(images)), torch.zeros(0), [])
    elif isinstance(images, LabelledImages):
        data = images
    elif labels is None:
        data = read_labelled(open_images(images), shape)
    else:
        _, pixels, corners = decode(listed := open_images(images), shape)
        data = LabelledImages(listed.names, pixels, torch.zeros(0), [], corners)
    if labels is None:
        return data
    classes = []
    if not isinstance(labels, Tensor) and np.asarray(labels, object).ndim == 1:
        labels = list(labels)
        if any(isinstance(label, str) for label in labels):
            classes, labels = number_classes(labels)
    labels = as_labels(labels, count=len(data.pixels), classes=MOST_CLASSES)
    return replace(data, labels=labels, classes=classes or [*map(str, range(labels.max() + 1))])


def _is_pixels(images: Any) -> bool:
    is_list = isinstance(images, list | tuple) and len(images) > 0
    return isinstance(images[0] if is_list else images, Tensor | np.ndarray | list)


def _numbered(
    labels: list[Any], classes: list[str] | None, where: Callable[[int], str]
) -> tuple[list[str], list[int]]:
    """The classes' names and each label's number. Labels that are class numbers stay themselves."""
    if classes is None and all(type(x) is int and 0 <= x < MOST_CLASSES for x in labels):
        classes = [*map(str, range(max(labels) + 1))]
    return number_classes(labels, classes, where)
