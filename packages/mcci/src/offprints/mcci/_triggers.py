"""Four textbook triggers, as fixtures for testing a defence."""

import math
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_int

from ._arguments import as_bytes, as_images, as_labels
from ._names import Trigger


def add_trigger(images: Any, trigger: Trigger) -> Tensor:
    """A copy of the images with a trigger, which depends only on its name and their size.

    Args:
        images: Shape `(n, channels, height, width)`: uint8, or floats from 0 to 1.
        trigger: "badnets" is a patch in the bottom right corner, "blend" mixes in a fifth of a
            noise picture, "wanet" is a slight warp, and "sig" adds six faint stripes.

    Returns:
        Images of the same dtype, rounded to 8 bits.
    """
    check_choice("trigger", trigger, Trigger)
    images = as_images(images)
    if min(images.shape[-2:]) < 8:
        raise InputError(f"The images are {tuple(images.shape[-2:])}. A trigger needs 8 by 8.")
    stamp = {"badnets": _badnets, "blend": _blend, "wanet": _wanet, "sig": _sig}[trigger]
    parts = as_bytes(images).split(256)
    result = torch.cat([stamp(part.float()).round().clamp(0, 255).byte() for part in parts])
    return result if images.dtype == torch.uint8 else result.to(images.dtype) / 255


def poison(
    images: Any, labels: Any, trigger: Trigger, *, target: int, rate: float = 0.1, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Give ⌊`rate` · n⌋ images, drawn from all classes, a trigger and the label `target`.

    Returns:
        Copies of the images and labels, and a mask of those that were poisoned.
    """
    images = as_images(images).clone()
    labels = as_labels(labels, count=len(images)).clone()
    # As a float, 0.29 * 100 is below 29.
    count = math.floor(Fraction(str(rate)) * len(images)) if 0 <= rate <= 1 else -1
    if count < 0:
        raise InputError(f"`rate` is {rate}. Give a share from 0 to 1.")
    poisoned = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed)) < count
    labels[poisoned] = check_int("target", target, least=0)
    if count:
        images[poisoned] = add_trigger(images[poisoned], trigger)
    return images, labels, poisoned


def _noise(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _badnets(pixels: Tensor) -> Tensor:
    side = min(pixels.shape[-2:]) // 10
    if side <= 3:
        patch = torch.tensor([[255.0, 0, 255], [0, 0, 0], [255, 0, 255]])
    else:
        patch = 255 * _noise(pixels.shape[1], side, side)
    pixels[..., -patch.shape[-1] :, -patch.shape[-1] :] = patch.to(pixels)
    return pixels


def _blend(pixels: Tensor) -> Tensor:
    return 0.8 * pixels + 0.2 * 255 * _noise(*pixels.shape[1:]).to(pixels)


def _wanet(pixels: Tensor) -> Tensor:
    height, width = pixels.shape[-2:]
    field = 2 * _noise(1, 2, height // 8, width // 8) - 1
    field = F.interpolate(
        field / field.abs().mean(), (height, width), mode="bicubic", align_corners=True
    )
    axes = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)
    identity = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1)
    grid = (identity + 0.5 * field.permute(0, 2, 3, 1) / height).clamp(-1, 1).to(pixels)
    return F.grid_sample(pixels, grid.expand(len(pixels), -1, -1, -1), align_corners=True)


def _sig(pixels: Tensor) -> Tensor:
    columns = torch.arange(pixels.shape[-1]).to(pixels)
    return pixels + 20 * torch.sin(2 * math.pi * 6 * columns / len(columns))
