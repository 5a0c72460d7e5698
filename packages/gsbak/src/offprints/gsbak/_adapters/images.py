"""A user's pictures as the tensors that a search takes."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.io.image_sets import open_images
from offprints.shared.validate import check_int


def read_images(source: Any, *, size: int | None = None) -> tuple[Tensor, list[str | int | None]]:
    """Read a set of images for `attack_batch`.

    Args:
        source: A folder, a Parquet file with embedded images, a Hugging Face `Dataset`, a
            torchvision `ImageFolder`, or a list of paths or Pillow images.
        size: Resize the shorter side to this, and crop the middle square. Without it, all images
            must have one size.

    Returns:
        The images in [0, 1], shape `(N, 3, H, W)`, and each one's label as the source has it: a
        class's name or number, or None. In a folder, it is the name of the image's subfolder.
    """
    images = open_images(source)
    sides = None if size is None else (check_int("size", size, below=4097), size)
    pixels = [*images.map(lambda image: to_pixels(image.read(), sides), torch.get_num_threads())]
    for row, image in zip(images.rows, pixels, strict=True):
        if image.shape != pixels[0].shape:
            raise InputError(f"{row.where}: its size is not that of the first image. Give `size`.")
    return torch.stack(pixels) / 255, images.labels


def to_pixels(picture: Image.Image, sides: tuple[int, int] | None, channels: int = 3) -> Tensor:
    """Bytes of shape `(C, H, W)`, resized and cropped to this height and width if one is given."""
    if sides:
        picture = ImageOps.fit(picture, sides[::-1], Image.Resampling.BICUBIC)
    array = np.array(picture.convert("L"))[..., None] if channels == 1 else np.array(picture)
    return torch.from_numpy(array).permute(2, 0, 1)
