"""The learned indication networks, and a small semantic network for training from scratch."""

from collections.abc import Sequence

import torch
from torch import nn

EMBEDDING = 100


def conv_indicator(shape: Sequence[int]) -> nn.Sequential:
    """The paper's network for 32 by 32 spectra or, above 64 by 64, its network for 224 by 224."""
    channels, large = shape[0], min(shape[1:]) > 64
    widths = (96, 256, 384, 384, 256, 256) if large else (32, 32, 64, 64, 128, 128)
    kernels = [(3, 1, 1)] * 6  # Size, stride and padding.
    if large:
        kernels[:2] = (11, 4, 2), (5, 1, 2)
    layers = nn.Sequential()
    for number, (width, kernel) in enumerate(zip(widths, kernels, strict=True)):
        layers.extend([nn.Conv2d(channels, width, *kernel, bias=large), nn.ELU()])
        layers.append(nn.BatchNorm2d(channels := width))
        if number % 2:
            dropout = (0.2, 0.3, 0.4)[number // 2]
            layers.extend([nn.MaxPool2d(3 if large else 2, 2), nn.Dropout(dropout)])
    with torch.no_grad():
        flat = layers.eval()(torch.zeros(1, *shape)).numel()
    layers.extend([nn.Flatten(), nn.Linear(flat, EMBEDDING)])
    return layers.to(memory_format=torch.channels_last).train()


def mlp_indicator(shape: Sequence[int]) -> nn.Sequential:
    """Sixteen hidden units over the standardised frequencies."""
    size = torch.Size(shape).numel()
    return nn.Sequential(
        nn.Flatten(),
        nn.BatchNorm1d(size, affine=False),
        nn.Dropout(0.2),
        nn.Linear(size, 16),
        nn.ReLU(),
        nn.Linear(16, EMBEDDING),
    )


def small_cnn() -> nn.Sequential:
    """Four convolutions for RGB images of about 32 by 32. Saved models depend on its layout."""
    layers = nn.Sequential()
    for inputs, outputs, *kernel in ((3, 24, 4, 2), (24, 48, 3, 2), (48, 48, 3, 1), (48, 96, 3, 2)):
        layers.append(nn.Conv2d(inputs, outputs, *kernel, padding=1, bias=False))
        layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
    return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
