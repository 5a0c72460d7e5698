"""The spectrum $S(x)$, from which the indicator learns whether an image carries a trigger."""

import math

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import full_precision

_FFT_FROM = 96  # Below this side, two matrix products are faster.


def spectrum(images: Tensor) -> Tensor:
    r"""The orthonormal 2-D DCT-II of the last two axes.

    $$ S = D_H X D_W^\top, \qquad (D_N)_{kn} = c_k \cos \frac{\pi (2n + 1) k}{2N} $$

    with $c_0 = \sqrt{1/N}$, and $c_k = \sqrt{2/N}$ otherwise.

    Args:
        images: The $X$, shape `(..., height, width)`. They are not rescaled.

    Returns:
        The signed spectra, of the same shape and on the same device. Integers give float32.
    """
    images = torch.as_tensor(images.copy() if isinstance(images, np.ndarray) else images)
    if images.ndim < 2:
        raise InputError(f"`images` has shape {tuple(images.shape)}. Give (..., height, width).")
    pixels = images if images.is_floating_point() else images.float()
    if _suits_an_fft(pixels):
        workers = torch.get_num_threads()
        return torch.from_numpy(
            fft.dctn(pixels.numpy(), axes=(-2, -1), norm="ortho", workers=workers)
        )
    # In bfloat16, the rounding of the low frequencies would drown the high ones.
    with full_precision():
        rows, columns = (_basis(side).to(pixels) for side in pixels.shape[-2:])
        return rows @ pixels @ columns.T


def _suits_an_fft(pixels: Tensor) -> bool:
    """Whether SciPy can take these images, and is faster. A large prime side would be slow."""
    is_recorded = pixels.requires_grad or torch.jit.is_tracing() or torch.compiler.is_compiling()
    is_plain = pixels.is_cpu and pixels.dtype.itemsize >= 4 and not is_recorded
    sides = pixels.shape[-2:]
    return is_plain and all(side >= _FFT_FROM and fft.next_fast_len(side) == side for side in sides)


def _basis(side: int) -> Tensor:
    """The orthonormal DCT-II matrix $D_N$."""
    steps = torch.arange(side, dtype=torch.float64, device="cpu")
    basis = torch.cos(torch.outer(steps, 2 * steps + 1) * (math.pi / (2 * side)))
    basis[0] /= math.sqrt(2)
    return basis * math.sqrt(2 / side)
