"""The paper's MLP, for the commands."""

from itertools import pairwise

from torch import nn


def mlp(features: int, outputs: int, *, depth: int, width: int, bias: bool = True) -> nn.Sequential:
    """`depth` linear layers, with ReLU between them."""
    sizes = [features, *[width] * (depth - 1), outputs]
    layers = [own for pair in pairwise(sizes) for own in (nn.Linear(*pair, bias=bias), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])
