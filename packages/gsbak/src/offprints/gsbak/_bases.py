"""Two orthonormal bases of the same low-frequency images: whole waves, and local tiles."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import fft, linalg
from torch import Tensor

from ._goal import Array


def waves(size: int, kept: int) -> Array:
    """The first columns of the orthonormal inverse DCT, shape `(size, kept)`."""
    return fft.idct(np.eye(size, kept), axis=0, norm="ortho")


@dataclass(frozen=True)
class Basis:
    """A separable basis. Each matrix has a basis vector in each column."""

    colours: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def like(cls, image: Tensor, *matrices: Array) -> "Basis":
        """With the image's device, and at least single precision."""
        dtype = torch.promote_types(image.dtype, torch.float32)
        return cls(*(torch.tensor(each, dtype=dtype, device=image.device) for each in matrices))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.colours.shape[1], self.rows.shape[1], self.columns.shape[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def images(self, coefficients: Array) -> Tensor:
        """From shape `(..., size)` to `(..., C, H, W)`."""
        block = torch.from_numpy(coefficients).to(self.rows).unflatten(-1, (self.shape[0], -1))
        block = (self.colours @ block).unflatten(-1, self.shape[1:])
        return self.rows @ (block @ self.columns.T)

    def coefficients(self, image: Tensor) -> Array:
        """Those of the image's projection."""
        block = (self.rows.T @ image.to(self.rows) @ self.columns).flatten(1)
        return (self.colours.T @ block).flatten().cpu().double().numpy()


def wave_basis(image: Tensor, reduction: int) -> Basis:
    """The paper's: in each channel, the top-left block of the two-dimensional DCT."""
    channels, *sides = image.shape
    kept = [waves(side, max(1, side // reduction)) for side in sides]
    return Basis.like(image, np.eye(channels), *kept)


def tile_basis(image: Tensor, reduction: int, tiles: int) -> tuple[Basis, np.ndarray]:
    """The same space, by a DCT within each of `tiles` × `tiles` patches, and across channels.

    Returns:
        The basis, and the colour, the patch and the frequency of each vector, shape `(3, size)`.
    """
    channels, *sides = image.shape
    matrices, patches, frequencies = [], [], []
    for side in sides:
        kept = max(1, side // reduction)
        widths = [len(part) for part in np.array_split(range(kept), min(tiles, kept))]
        local = linalg.block_diag(*(waves(width, width) for width in widths))
        matrices.append(waves(side, kept) @ waves(kept, kept).T @ local)
        patches.append(np.repeat(range(len(widths)), widths))
        frequencies.append(np.concatenate([np.arange(width) / width for width in widths]))
    basis = Basis.like(image, waves(channels, channels), *matrices)
    colour, row, column = np.indices(basis.shape).reshape(3, -1)
    patch = patches[0][row] * tiles + patches[1][column]
    band = (8 * np.hypot(frequencies[0][row], frequencies[1][column])).astype(int)
    return basis, np.stack([colour, patch, band])
