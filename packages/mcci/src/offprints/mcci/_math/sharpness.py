"""Local sharpness, in which a warp leaves its mark.

A warp moves each place by its own fraction of a pixel, and interpolation blurs it by an amount that
depends on that fraction. So all warped images are a little soft in the same places.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

# How often the second difference is taken down and across. Each follows from an earlier one.
ORDERS = (0, 1), (1, 0), (0, 2), (2, 0), (1, 1), (1, 2), (2, 1), (0, 3), (3, 0)
_FLOOR = 1e-3  # Keeps the logarithm of a flat area finite. It is below the noise of 8-bit rounding.
_MOST_CELLS = 32  # Along a side.


def sharpness(pixels: Tensor) -> Tensor:
    r"""The log energies of high-order pixel differences, in cells of 2 by 2 pixels.

    $$ \log \Big( \varepsilon + \operatorname{mean}_\text{cell} (\Delta_y^i \Delta_x^j X)^2 \Big) $$

    where $\Delta$ is the filter $(1, -2, 1) / 4$, and $(i, j)$ runs through `ORDERS`. It is taken
    of the brightness, and again of the two colour differences together. In a large image, the
    logarithms are averaged down to 32 by 32 cells.

    Args:
        pixels: Floats from 0 to 255, shape `(n, 1 or 3, height, width)`.

    Returns:
        Shape `(n, *sharpness_shape(pixels.shape[1:]))`.
    """
    if pixels.shape[1] == 3:
        red, green, blue = pixels.unbind(1)
        pixels = torch.stack([(red + green + blue) / 3, red - green, blue - green], dim=1)
    differences, energies = {(0, 0): pixels}, []
    for down, across in ORDERS:
        earlier, axis = ((down, across - 1), -1) if across else ((down - 1, 0), -2)
        differences[down, across] = _second_difference(differences[earlier], axis)
        energy = _cell_means(differences[down, across].square())
        energies.append(energy[:, :1])
        if pixels.shape[1] == 3:
            energies.append((energy[:, 1:2] + energy[:, 2:]) / 2)
    logarithms = torch.cat(energies, dim=1).add_(_FLOOR).log_()
    return F.avg_pool2d(logarithms, _pooling(pixels.shape[-2:]), ceil_mode=True)


def sharpness_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The number of energies, and of cells down and across, for one image of this shape."""
    channels, *sides = shape
    cells = (-(side // 2 // -step) for side, step in zip(sides, _pooling(sides), strict=True))
    return len(ORDERS) * min(channels, 2), *cells


def _pooling(sides: Sequence[int]) -> list[int]:
    return [-(side // 2 // -_MOST_CELLS) for side in sides]


def _second_difference(values: Tensor, axis: int) -> Tensor:
    """The filter (1, -2, 1) / 4 along an axis, with the image mirrored at its edges."""
    length = values.shape[axis]
    padded = F.pad(values, (1, 1, 0, 0) if axis == -1 else (0, 0, 1, 1), mode="reflect")
    neighbours = padded.narrow(axis, 0, length) + padded.narrow(axis, 2, length)
    return neighbours.sub_(values, alpha=2).mul_(0.25)


def _cell_means(values: Tensor) -> Tensor:
    """As `avg_pool2d(values, 2)`, which is several times slower on a CPU."""
    rows = values[..., :-1:2, :] + values[..., 1::2, :]
    return (rows[..., :-1:2] + rows[..., 1::2]).mul_(0.25)
