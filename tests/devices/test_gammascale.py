import math

import torch
from sklearn.datasets import load_digits
from torch import nn

from offprints.gammascale import Recipe, sweep


def test_the_largest_stable_rates(assert_as_on_cpu):
    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    data = (pixels.float().view(-1, 1, 8, 8) - 5) / 6, classes

    def log_rates(device, dtype):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(288, 10))
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            found = sweep(network.to(device), data, recipe=Recipe(steps=20), gammas=[0.01, 1])
        return [math.log(window.lr_max) for window in found.windows]

    assert_as_on_cpu(log_rates)


def test_a_language_models_losses(assert_as_on_cpu):
    tokens = torch.randint(11, (200, 7), generator=torch.Generator().manual_seed(0))
    data = tokens, ((tokens + 1) % 11).masked_fill(tokens == 3, -100)
    recipe = Recipe(steps=20, loss="cross-entropy", optimizer="adam", single_rate=True)
    grid = {"gammas": [1e-3, 1], "learning_rates": [1e-5], "resolution": None, "seeds": [0]}

    def losses(device, dtype):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Embedding(11, 16), nn.Tanh(), nn.Linear(16, 11))
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            found = sweep(network.to(device), data, recipe=recipe, **grid)
        return [cell.loss for cell in found.cells]

    assert_as_on_cpu(losses)
