"""A folder of images, with a subfolder for each class, as one tensor of bytes."""

import logging
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from offprints.shared.devices import check_memory
from offprints.shared.errors import InputError
from offprints.shared.io.images import find_images, read_image
from offprints.shared.progress import tracker

from .options import ReadOptions

_LOG = logging.getLogger(__name__)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class ImageSet:
    """Square images, and their paths within the folder, with forward slashes."""

    names: list[str]
    pixels: Tensor

    @property
    def side(self) -> int:
        return self.pixels.shape[-1]

    @property
    def subfolders(self) -> list[str]:
        """The first folder in each path, or "" for an image that is in none."""
        return [name.split("/")[0] if "/" in name else "" for name in self.names]

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.subfolders))

    @property
    def labels(self) -> Tensor:
        numbers = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([numbers[name] for name in self.subfolders])


def read_classes(folder: Path, side: int | None, reading: ReadOptions) -> ImageSet:
    """Training images. By default they keep their usual side, up to 224."""
    paths, others = find_images(folder)
    loose = [path for path in paths if path.parent == folder]
    paths = [path for path in paths if path.parent != folder]
    _check_classes(folder, {path.relative_to(folder).parts[0] for path in paths})
    pictures = _read(folder, paths, side or _usual_side(paths), reading)
    _check_classes(folder, set(pictures.classes))
    _warn_left_out(others, "are no images")
    _warn_left_out(loose, "are in no class's folder")
    return pictures


def read_images(path: Path, side: int, reading: ReadOptions) -> ImageSet:
    """One image, or all those in a folder."""
    if path.is_file():
        return _read(path.parent, [path], side, reading)
    paths, others = find_images(path)
    pictures = _read(path, paths, side, reading)
    _warn_left_out(others, "are no images")
    return pictures


def _check_classes(folder: Path, classes: set[str]) -> None:
    if classes and {name.lower() for name in classes} <= _SPLITS:
        raise InputError(
            f"{folder}: its folders, {', '.join(sorted(classes))}, look like splits and not "
            "classes. Give the one that holds the training classes."
        )
    if len(classes) < 2:
        raise InputError(
            f"{folder}: {len(classes)} of its folders hold images. Give a folder with a subfolder "
            "for each class, and at least two."
        )


def _usual_side(paths: Sequence[Path]) -> int:
    sides = []
    for path in paths[:: len(paths) // 32 + 1]:
        with suppress(InputError):  # It is reported when all are read.
            sides.append(min(read_image(path).size))
    return min(max(statistics.median_low(sides or [0]), 8), 224)


def _read(folder: Path, paths: Sequence[Path], side: int, reading: ReadOptions) -> ImageSet:
    _check_memory(len(paths), side, reading)
    pixels = np.empty((len(paths), 3, side, side), dtype=np.uint8)
    names, broken = [], []

    def load(path: Path) -> np.ndarray | None:
        try:
            # Squeezed and not cropped, as a crop would hide a trigger in a corner from the search.
            return np.asarray(read_image(path).resize((side, side), Image.Resampling.BICUBIC))
        except InputError as error:
            if reading.skip_broken:
                return None
            raise InputError(f"{error} Or add --skip-broken.") from error

    with ThreadPoolExecutor(torch.get_num_threads()) as pool, tracker("Reading") as update:
        for done, (path, array) in enumerate(zip(paths, pool.map(load, paths), strict=True)):
            update(done, len(paths))
            if array is None:
                broken.append(path)
            else:
                pixels[len(names)] = array.transpose(2, 0, 1)
                names.append(path.relative_to(folder).as_posix().encode(errors="replace").decode())
    if not names:
        raise InputError(f"{folder}: none of its images can be read. Save them as PNG or JPEG.")
    _warn_left_out(broken, "cannot be read")
    return ImageSet(names, torch.from_numpy(pixels[: len(names)]))


def _check_memory(count: int, side: int, reading: ReadOptions) -> None:
    if reading.ignore_size:
        return
    # Up to three copies of the bytes, and three of the floats from which the whitening is taken.
    needed = 3 * (count + 4 * min(count, 512)) * 3 * side**2
    what = f"Holding {count} images of side {side}"
    check_memory(what, needed, torch.device("cpu"), advice="Take fewer or smaller ones")


def _warn_left_out(paths: Sequence[Path], reason: str) -> None:
    if paths:
        _LOG.warning(f"Left out files that {reason}: {len(paths)}, such as {paths[0]}.")
