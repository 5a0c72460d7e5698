"""Tiny models, and exact minima that share no code with the package."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy import optimize

from offprints.gsbak._cli.app import main
from testkit.commands import invoke


class Watched:
    """A model that counts its images, and checks that each lies in the box."""

    def __init__(self, model):
        self.model, self.count, self.sizes = model, 0, []

    def __call__(self, images):
        assert 0 <= images.min() <= images.max() <= 1
        self.count += len(images)
        self.sizes.append(len(images))
        return self.model(images)


class Linear:
    def __init__(self, seed=0, shape=(3, 8, 8), classes=6):
        generator = torch.Generator().manual_seed(seed)
        weights = torch.randn(classes, *shape, generator=generator).flatten(1)
        self.weights = 5 * weights / weights.shape[1] ** 0.5
        self.image = 0.4 + 0.2 * torch.rand(shape, generator=generator)

    def __call__(self, images):
        return (images.flatten(1) - 0.5) @ self.weights.T.to(images)

    def ranking(self):
        return self(self.image[None])[0].argsort(descending=True).tolist()

    def minimum(self, k=1, targets=None, labels=None, weights=None):
        """By SLSQP in the span of the weights, over every set that could end up on top."""
        weights = (self.weights if weights is None else weights).double().numpy()
        left, singular, _ = np.linalg.svd(weights, full_matrices=False)
        rows, logits = left * singular, self(self.image[None])[0].double().numpy()

        def least(above, below):
            high, low = np.array(list(itertools.product(above, below))).T
            passed = optimize.LinearConstraint(rows[high] - rows[low], logits[low] - logits[high])
            start, options = np.zeros(rows.shape[1]), {"ftol": 1e-14}
            found = optimize.minimize(lambda y: y @ y, start, constraints=passed, options=options)
            return found.fun**0.5

        classes = set(range(len(logits)))
        if targets:
            return least(targets, classes - set(targets))
        labels = labels or self.ranking()[:1]
        return min(least(top, labels) for top in itertools.combinations(classes - set(labels), k))


@pytest.fixture
def watched():
    return Watched


@pytest.fixture
def linear():
    return Linear


@pytest.fixture(params=["fast", "paper"])
def preset(request):
    return request.param


@pytest.fixture
def network():
    """A small ReLU network in train mode, and an 8-bit image with saturated pixels."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 6, 3, 2),
            torch.nn.BatchNorm2d(6),
            torch.nn.ReLU(),
            torch.nn.Dropout(),
            torch.nn.Flatten(),
            torch.nn.Linear(6 * 7 * 9, 5),
        )
        model[-1].weight.data *= 10
        return model, ((1.4 * torch.rand(3, 16, 20) - 0.2).clamp(0, 1) * 255).round() / 255


NAMES = ["cat, feline", "<b>dog</b>", "owl", "eel"]


def _save_model(folder, seed=0, **more):
    torch.manual_seed(seed)
    config = transformers.ViTConfig(
        **{"image_size": 16, "patch_size": 8, "hidden_size": 16, "intermediate_size": 16},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3},
        id2label=dict(enumerate(NAMES)),
        **more,
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    size = {"height": 16, "width": 16}
    transformers.ViTImageProcessor(size=size, image_mean=[0.4, 0.5, 0.6]).save_pretrained(folder)


@pytest.fixture
def save_model():
    return _save_model


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _save_model("model")
    Path("photos/more").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b.jpg", "more/c.png"]):
        pixels = np.random.default_rng(seed).integers(0, 256, (20, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{name}")

    def run(*flags, model="model", images="photos", budget=200):
        given = ["--model", model, "--images", images, "--budget", budget]
        return invoke(main, "audit", *given, *flags)

    return run
