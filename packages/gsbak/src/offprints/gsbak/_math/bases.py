"""Two orthonormal bases of the low-frequency images that are searched, and 8-bit rounding."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import fft, linalg
from torch import Tensor

from .goal import Array


def dct_matrix(size: int, kept: int) -> Array:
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
        """The basis on the image's device, in at least float32."""
        dtype = torch.promote_types(image.dtype, torch.float32)
        return cls(*(torch.tensor(part, dtype=dtype, device=image.device) for part in matrices))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.colours.shape[1], self.rows.shape[1], self.columns.shape[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def images(self, coefficients: Array) -> Tensor:
        """The images with these coefficients: from `(..., size)` to `(..., C, H, W)`."""
        block = torch.from_numpy(coefficients).to(self.rows).unflatten(-1, (self.shape[0], -1))
        block = (self.colours @ block).unflatten(-1, self.shape[1:])
        return self.rows @ (block @ self.columns.T)

    def coefficients(self, image: Tensor) -> Array:
        """The coefficients of an image's projection onto the basis, shape `(size,)`."""
        block = (self.rows.T @ image.to(self.rows) @ self.columns).flatten(1)
        return (self.colours.T @ block).flatten().cpu().double().numpy()


def dct_basis(image: Tensor, reduction: int) -> Basis:
    """The paper's basis: in each channel, the top-left block of the two-dimensional DCT."""
    channels, *sides = image.shape
    kept = [dct_matrix(side, max(1, side // reduction)) for side in sides]
    return Basis.like(image, np.eye(channels), *kept)


def patch_dct_basis(
    image: Tensor, reduction: int, patches_per_side: int
) -> tuple[Basis, np.ndarray]:
    """A basis of the same space as `dct_basis`, by a DCT within each patch and across channels.

    Returns:
        The basis, and the colour, the patch and the frequency of each vector, shape `(3, size)`.
    """
    channels, *sides = image.shape
    matrices, patches, frequencies = [], [], []
    for side in sides:
        kept = max(1, side // reduction)
        widths = [len(part) for part in np.array_split(range(kept), min(patches_per_side, kept))]
        local = linalg.block_diag(*(dct_matrix(width, width) for width in widths))
        matrices.append(dct_matrix(side, kept) @ dct_matrix(kept, kept).T @ local)
        patches.append(np.repeat(range(len(widths)), widths))
        frequencies.append(np.concatenate([np.arange(width) / width for width in widths]))
    basis = Basis.like(image, dct_matrix(channels, channels), *matrices)
    colour, row, column = np.indices(basis.shape).reshape(3, -1)
    patch = patches[0][row] * patches_per_side + patches[1][column]
    band = (8 * np.hypot(frequencies[0][row], frequencies[1][column])).astype(int)
    return basis, np.stack([colour, patch, band])


def round_to_8_bits(images: Tensor) -> Tensor:
    """The images as they would come back from an 8-bit file."""
    return (images * 255).round() / 255
