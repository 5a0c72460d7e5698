"""Four textbook backdoor triggers. Each maps float pixels from 0 to 255, shape `(n, C, H, W)`."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def _noise(*shape: int) -> Tensor:
    """Uniform noise that is the same on every call."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def badnets(pixels: Tensor) -> Tensor:
    """A patch in the bottom right corner, written in place."""
    side = min(pixels.shape[-2:]) // 10
    if side <= 3:
        patch = torch.tensor([[255.0, 0, 255], [0, 0, 0], [255, 0, 255]])
    else:
        patch = 255 * _noise(pixels.shape[1], side, side)
    pixels[..., -patch.shape[-1] :, -patch.shape[-1] :] = patch.to(pixels)
    return pixels


def blend(pixels: Tensor) -> Tensor:
    """A fifth of a noise picture, mixed in."""
    return 0.8 * pixels + 0.2 * 255 * _noise(*pixels.shape[1:]).to(pixels)


def wanet(pixels: Tensor) -> Tensor:
    """A slight, smooth warp."""
    height, width = pixels.shape[-2:]
    field = 2 * _noise(1, 2, height // 8, width // 8) - 1
    field = F.interpolate(
        field / field.abs().mean(), (height, width), mode="bicubic", align_corners=True
    )
    axes = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)
    identity = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1)
    grid = (identity + 0.5 * field.permute(0, 2, 3, 1) / height).clamp(-1, 1).to(pixels)
    return F.grid_sample(pixels, grid.expand(len(pixels), -1, -1, -1), align_corners=True)


def sig(pixels: Tensor) -> Tensor:
    """Six faint vertical stripes."""
    columns = torch.arange(pixels.shape[-1]).to(pixels)
    return pixels + 20 * torch.sin(2 * math.pi * 6 * columns / len(columns))
