"""The learned indicators $a$, which map a spectrum to an embedding, and the absent one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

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


class ZeroIndicator(nn.Module):
    """The indicator of an undefended model: it adds nothing to the logits."""

    def forward(self, images: Tensor) -> Tensor:
        return images.new_zeros(len(images), 1)
