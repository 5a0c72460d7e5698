"""A user's images, decoded once into a tensor of bytes on disk."""

import io
import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.image_sets import ImageSet
from offprints.shared.io.images import StoredImage

from .spool import spool

_LOG = logging.getLogger(__name__)
_USUAL_SIDE, _WIDEST_CORNER = 224, 64


@public
@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Decoded images. The tensors lie in temporary files, and need not fit in memory.

    Attributes:
        names: Each image's path within its folder, or its row.
        pixels: Bytes of shape `(n, channels, height, width)`.
        labels: Each image's class number, shape `(n,)`.
        classes: The names of the classes, in the order of their numbers.
        corners: If any image was resized: each one's four corners before that, as one picture.
    """

    names: list[str]
    pixels: Tensor
    labels: Tensor
    classes: list[str]
    corners: Tensor | None = None

    @property
    def side(self) -> int:
        """The images' width."""
        return self.pixels.shape[-1]

    def __repr__(self) -> str:
        return f"LabelledImages({tuple(self.pixels.shape)}, {len(self.classes)} classes)"


def decode(
    images: ImageSet,
    shape: Sequence[int] | None,
    *,
    skip_broken: bool = False,
    with_corners: bool = True,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> tuple[list[int], Tensor, Tensor | None]:
    """The indices of the images that could be read, their pixels, and their corners.

    Args:
        images: They are decoded on several threads.
        shape: Channels, height and width. By default RGB, at their usual side up to 224.
        skip_broken: Leave out images that cannot be read, with a warning.
        with_corners: Whether the corners are wanted.
        progress: Called with the images done and their total.
    """
    usual = _usual_side(images)
    shape = shape or (3, *[min(max(usual, 8), _USUAL_SIDE)] * 2)
    corner = min(max(usual // 2, 4), _WIDEST_CORNER) if with_corners else 0
    # One factor for all images, or the same patch would lie in different places in their corners.
    factor = _reduction(usual, shape)
    read = partial(_read, shape=shape, corner=corner, factor=factor, skip_broken=skip_broken)
    kept, any_resized = [], False
    with (
        spool(len(images), shape) as pixels,
        spool(len(images), (shape[0], 2 * corner, 2 * corner)) as corners,
    ):
        for index, found in enumerate(images.map(read, torch.get_num_threads())):
            progress(index, len(images))
            if found:
                kept.append(index)
                pixels.append(found[0])
                corners.append(found[1])
                any_resized |= found[2]
        if not kept:
            raise InputError("None of the images can be read. Save them as PNG or JPEG.")
        broken = sorted(set(range(len(images))).difference(kept))
        warn_left_out([images.rows[index].where for index in broken], "cannot be read")
        return kept, pixels.tensor(), corners.tensor() if any_resized and corner else None


def warn_left_out(files: Sequence[object], reason: str) -> None:
    """Say how many files were left out, and name one."""
    if files:
        _LOG.warning(f"Left out files that {reason}: {len(files)}, such as {files[0]}.")


def _usual_side(images: ImageSet) -> int:
    sides = []
    for image in images.select(range(0, len(images), len(images) // 32 + 1)):
        with suppress(InputError):  # It is reported when all are read.
            sides.append(_jpeg_side(image) or min(image.read().size))
    return statistics.median_low(sides or [0])


def _reduction(side: int, shape: Sequence[int]) -> int:
    """The power of two by which an image can shrink, as a JPEG does while it is decoded.

    Detail that is lost at twice the model's resolution is lost to the model too.
    """
    times = side // (2 * max(*shape[1:], _USUAL_SIDE))
    return 2 ** max(times.bit_length() - 1, 0)


def _jpeg_side(image: StoredImage) -> int | None:
    """The shorter side that a JPEG's header gives, or None for anything else."""
    if isinstance(source := image.source, Image.Image):
        return None
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with Image.open(file, formats=["JPEG"]) as header:
            return min(header.size)
    except (OSError, ValueError, Image.DecompressionBombError):  # `read` reports a broken file.
        return None


def _shrunk(image: StoredImage, shape: Sequence[int], factor: int) -> tuple[Image.Image, int]:
    """The picture, shrunk by `factor` or by as much of it as it has room for, and by how much."""
    if factor > 1 and (side := _jpeg_side(image)):
        picture = image.read(min_side=side // min(factor, _reduction(side, shape)))
    else:
        side = min((picture := image.read()).size)
    factor = min(factor, _reduction(side, shape))
    return picture.reduce(factor // round(side / min(picture.size))), factor


def _read(
    image: StoredImage, *, shape: Sequence[int], corner: int, factor: int, skip_broken: bool
) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """An image's pixels and corners, channels first, and whether it had to be resized."""
    channels, height, width = shape
    try:
        picture, shrunk_by = _shrunk(image, shape, factor)
    except InputError as error:
        if skip_broken:
            return None
        raise InputError(f"{error} Or add --skip-broken, which `read_images` has too.") from error
    picture = picture.convert("L") if channels == 1 else picture
    native = np.atleast_3d(np.asarray(picture.reduce(factor // shrunk_by)))
    is_resized = picture.size != (width, height)
    # Squeezed and not cropped, as a crop would hide a trigger at the edge from the search.
    squeezed = np.atleast_3d(np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC)))
    for axis, side in enumerate(native.shape[:2]):
        native = native.take([*range(corner), *range(side - corner, side)], axis, mode="clip")
    return squeezed.transpose(2, 0, 1), native.transpose(2, 0, 1), is_resized
