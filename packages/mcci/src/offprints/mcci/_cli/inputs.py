"""The images that a command is given."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offprints.shared.devices import check_memory
from offprints.shared.io.image_sets import open_images
from offprints.shared.progress import tracker

from .._adapters.images import LabelledImages, decode, warn_left_out
from .._method.sources import read_labelled
from .._method.validate import check_two_classes
from .options import ReadOptions


def read_classes(
    path: Path, side: int | None, reading: ReadOptions, *, copies: int = 0
) -> LabelledImages:
    """Training images, of which the command will hold this many copies in memory."""
    shape = (3, side, side) if side else None
    with tracker("Reading") as update:
        found = read_labelled(
            open_images(path), shape, skip_broken=reading.skip_broken, progress=update
        )
    check_two_classes(found.labels)
    present, labels = found.labels.unique(return_inverse=True)
    if not reading.ignore_size:
        _check_memory(found.pixels, len(present), copies)
    return replace(found, labels=labels, classes=[found.classes[n] for n in present.tolist()])


def read_any(path: Path, side: int, reading: ReadOptions) -> tuple[list[str], Tensor, list[Any]]:
    """The names and pixels of images that need no labels, and each one's label or None."""
    images = open_images(path)
    options: dict[str, Any] = {"skip_broken": reading.skip_broken, "with_corners": False}
    with tracker("Reading") as update:
        kept, pixels, _ = decode(images, (3, side, side), progress=update, **options)
    warn_left_out(images.left_out, "are no images")
    images = images.select(kept)
    return images.names, pixels, images.labels


def _check_memory(pixels: Tensor, classes: int, copies: int) -> None:
    count, size = len(pixels), pixels[0].numel()
    # The sample for the whitening, each class's filters, and each image's responses to them.
    floats = 2 * min(count, 512) * size + 8 * classes * size + 5 * count * classes
    what = f"Searching {count:,} images of side {pixels.shape[-1]} in {classes:,} classes"
    needed = 4 * floats + copies * count * size
    check_memory(what, needed, torch.device("cpu"), advice="Take fewer or smaller images")
