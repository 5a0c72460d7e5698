"""How well a model knows each answer, from one teacher-forced pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._gradients import finite
from ._reading import Weights, read
from ._tofu import extraction_strength
from ._tokens import Example, batches


@dataclass(frozen=True)
class Answer:
    """The mean negative log-likelihood of its tokens, and which were the model's best guess."""

    nll: float
    correct: list[bool]

    @property
    def extraction(self) -> float:
        return extraction_strength(self.correct)


@torch.no_grad()
def teacher_force(
    model: Any, examples: Sequence[Example], batch_size: int, weights: Weights | None = None
) -> list[Answer]:
    """Each example's answer, with any `weights` in place of the model's own."""
    found = {}
    for places, batch in batches(examples, batch_size):
        reading = read(model, batch, weights=weights)
        logps, guesses = map(reading.split, (reading.logps, reading.distribution.argmax(dim=-1)))
        for place, example, own, guessed in zip(places, batch, logps, guesses, strict=True):
            correct = [a == b for a, b in zip(guessed.tolist(), example.answer, strict=True)]
            found[place] = Answer(finite(-own.mean().item()), correct)
    return [found[place] for place in range(len(examples))]
