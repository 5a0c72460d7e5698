"""The benchmarks' networks, other than the MLP."""

from torch import nn


def cnn(channels, width, side=8):
    """The authors' layout, of depth 4: two convolutions with pooling, a dense layer, a readout."""
    return nn.Sequential(
        *(nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 3, padding=1, bias=False), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(2 * width * (side // 4) ** 2, 8 * width, bias=False), nn.ReLU()),
        nn.Linear(8 * width, 10, bias=False),
    )
