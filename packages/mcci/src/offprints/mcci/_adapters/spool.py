"""Tensors that lie in temporary files, so that a data set need not fit in memory."""

import math
import shutil
import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError


class Spool:
    """A file that collects rows of one shape, and then serves them as one tensor."""

    def __init__(self, file: IO[bytes], shape: Sequence[int], dtype: type) -> None:
        self._file, self._shape, self._dtype = file, shape, dtype

    def append(self, rows: np.ndarray) -> None:
        """Add one row, or several."""
        self._file.write(np.ascontiguousarray(rows, self._dtype).data)

    def tensor(self) -> Tensor:
        """All rows. The system keeps in memory as much of them as it has room for."""
        self._file.flush()
        return torch.from_numpy(np.memmap(self._file, self._dtype, "r+").reshape(-1, *self._shape))


@contextmanager
def spool(count: int, shape: Sequence[int], dtype: type = np.uint8) -> Generator[Spool]:
    """A `Spool` for up to `count` rows. Its file has no name, and goes when its tensor does."""
    folder, needed = tempfile.gettempdir(), count * math.prod(shape) * np.dtype(dtype).itemsize
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{count:,} images need {needed / 2**30:,.1f} GiB in {folder}, and {free / 2**30:,.1f} "
            "are free. Set TMPDIR to a folder on a larger disk, or choose a smaller image size."
        )
    with tempfile.TemporaryFile() as file:
        yield Spool(file, shape, dtype)


def spooled(batches: Iterable[Tensor], count: int, shape: Sequence[int], dtype: type) -> Tensor:
    """The batches, one after another, as one tensor on disk."""
    with spool(count, shape, dtype) as rows:
        for batch in batches:
            rows.append(batch.cpu().numpy())
        return rows.tensor()
