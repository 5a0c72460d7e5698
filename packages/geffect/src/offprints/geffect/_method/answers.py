"""How well a model knows each answer, from one teacher-forced pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._math.inner_product import finite
from .._math.tofu import extraction_strength
from .encoding import Example, batches
from .teacher_forcing import Weights, run_batch


@dataclass(frozen=True)
class Answer:
    """The mean negative log-likelihood of its tokens, and which were the model's best guess."""

    nll: float
    correct: list[bool]

    @property
    def extraction(self) -> float:
        return extraction_strength(self.correct)


@torch.no_grad()
def score_answers(
    model: Any, examples: Sequence[Example], batch_size: int, weights: Weights | None = None
) -> list[Answer]:
    """Score each example's answer. Any `weights` replace the model's parameters of those names."""
    found = {}
    for indices, batch in batches(examples, batch_size):
        batch_output = run_batch(model, batch, weights=weights)
        logps, guesses = map(
            batch_output.split, (batch_output.logps, batch_output.distribution.argmax(dim=-1))
        )
        for index, example, answer_logps, guessed in zip(
            indices, batch, logps, guesses, strict=True
        ):
            correct = [a == b for a, b in zip(guessed.tolist(), example.answer, strict=True)]
            found[index] = Answer(finite(-answer_logps.mean().item()), correct)
    return [found[index] for index in range(len(examples))]
