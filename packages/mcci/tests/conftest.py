import pytest
import torch
from torch import nn
from torch.nn import functional as F

from offprints.mcci import MCCI


@pytest.fixture(scope="session")
def scenes():
    """Smooth random pictures with a little grain. Class c has more of colour c."""

    def make(count, side=16, seed=0):
        generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
        coarse = torch.rand(count, 3, 4, 4, generator=generator) * 120 + 40
        coarse += 50 * F.one_hot(labels, 3)[:, :, None, None]
        pixels = F.interpolate(coarse, side, mode="bicubic")
        pixels += 3 * torch.randn(pixels.shape, generator=generator)
        return pixels.round().clamp(0, 255).byte(), labels

    return make


@pytest.fixture(scope="session")
def tiny():
    """A model for `scenes`, whose backbone has batch statistics."""

    def make(indicator="matched", side=16, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            backbone = nn.Sequential(
                nn.Conv2d(3, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveMaxPool2d(2)
            ).append(nn.Flatten())
        options = {"mean": 0.45, "std": 0.2, "num_classes": 3} | options
        return MCCI(backbone, image_size=side, indicator=indicator, **options)

    return make
