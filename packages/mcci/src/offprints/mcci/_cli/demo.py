"""The demo's data: scikit-learn's handwritten digits, in white on pieces of its two photographs."""

import numpy as np
import torch
from sklearn.datasets import load_digits, load_sample_images
from torch.nn import functional as F

from .._adapters.images import LabelledImages

SIDE, EPOCHS = 32, 10


def digits_on_photographs(seed: int) -> LabelledImages:
    """1,797 colour images of ten classes."""
    digits, labels = load_digits(return_X_y=True)
    ink = torch.tensor(digits / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    ink = F.interpolate(ink, SIDE, mode="bilinear")
    photographs = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    photographs = F.avg_pool2d(photographs.float(), 2)
    count, _, height, width = photographs.shape
    places = np.random.default_rng(seed).integers(
        (count, height - SIDE, width - SIDE), size=(len(ink), 3)
    )
    pieces = torch.stack([photographs[n, :, y : y + SIDE, x : x + SIDE] for n, y, x in places])
    pixels = (1 - ink) * 0.7 * pieces + ink * 255
    names = [f"{label}/{n}" for n, label in enumerate(labels)]
    return LabelledImages(names, pixels.round().byte(), torch.tensor(labels), list("0123456789"))
