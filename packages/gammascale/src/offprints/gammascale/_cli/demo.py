"""The demo: sweep a small MLP on digits, and train it with and without the scaling rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from sklearn.datasets import load_digits

from .._math.rules import scale_lr
from .._method.batches import Batch
from .._method.config import Recipe, decades
from .._method.result import Portrait, Run
from .._method.sweep import sweep
from .._method.trace import trace
from .load import mlp

DEPTH, WIDTH, SEEDS, BASE_LR, LONG_STEPS = 3, 32, 3, 0.3, 5000
GAMMAS = 1e-3, 1e-2, 1.0, 1e2, 1e3, 1e4
RECIPE = Recipe(steps=1000, noise=0.3, init="paper")


@dataclass(frozen=True)
class Demo:
    """A sweep, and longer runs at the scaled rate and at the rate of γ = 1."""

    portrait: Portrait
    scaled: list[Run]
    unscaled: list[Run]
    conclusion: str


def digits() -> Batch:
    """1,797 standardised images of 8 × 8 pixels, and their classes."""
    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    return ((pixels - pixels.mean(0)) / pixels.std(0).clamp(min=1)).float(), classes


def run_demo(seed: int, progress: Callable[[int, int], None]) -> Demo:
    """Measure the exponents on a plain grid, and then train at scaled and unscaled rates."""
    model, data = partial(mlp, 64, 10, depth=DEPTH, width=WIDTH, bias=False), digits()
    portrait = sweep(
        model,
        data,
        recipe=RECIPE,
        gammas=decades(1e-4, 1e4, 2),
        learning_rates=decades(1e-12, 1e12, 1),
        seeds=[(seed + offset) % 2**32 for offset in range(SEEDS)],
        progress=progress,
    )
    points = [(gamma, scale_lr(BASE_LR, gamma=gamma, depth=DEPTH)) for gamma in GAMMAS]
    points += [(gamma, BASE_LR) for gamma in GAMMAS]
    runs = trace(model, data, points, recipe=replace(RECIPE, steps=LONG_STEPS), seed=seed)
    scaled, unscaled = runs[: len(GAMMAS)], runs[len(GAMMAS) :]
    return Demo(portrait, scaled, unscaled, _conclude(portrait, scaled, unscaled))


def _conclude(portrait: Portrait, scaled: list[Run], unscaled: list[Run]) -> str:
    def trained(runs: list[Run]) -> list[Run]:
        return [run for run in runs if run.plateau and not run.diverged]

    text = (
        f"The exponent of the largest rate that trains is {portrait.lazy} at small γ (theory: 2), "
        f"and {portrait.rich} at large γ (theory: 2/{DEPTH} = {2 / DEPTH:.2f}). With the scaled "
        f"rate {len(trained(scaled))} of {len(GAMMAS)} runs train, and with the unscaled one "
        f"{len(trained(unscaled))}."
    )
    if ranked := sorted(trained(scaled), key=lambda run: run.loss[-1]):
        best, worst = ranked[0], ranked[-1]
        text += (
            f" Their losses run from {best.loss[-1]:.3f} at γ = {best.gamma:g} to "
            f"{worst.loss[-1]:.3f} at γ = {worst.gamma:g}; one seed cannot rank close ones."
        )
    return text
