"""Fine-tune a model on some answers: to relearn, and to give the demo something to unlearn."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .encoding import Example
from .teacher_forcing import analysis_mode, run_batch, trainable


def freeze_embeddings(model: Any) -> None:
    """Leave the input and output embeddings out of training, and so out of the G-effect."""
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        module.requires_grad_(False)


def finetune(
    model: Any,
    examples: Sequence[Example],
    epochs: int,
    *,
    rate: float,
    batch_size: int,
    seed: int,
    most_steps: int | None = None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> None:
    """Adam on the answers' tokens. The learning rate warms up for four steps, and decays late."""
    rng, weights, plan = random.Random(seed), list(trainable(model).values()), []
    for _ in range(epochs):
        order = rng.sample(list(examples), len(examples))
        plan += [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    plan = plan[:most_steps]
    optimiser = torch.optim.Adam(weights, rate, fused=True)
    with analysis_mode(model):
        for step, batch in enumerate(plan):
            optimiser.param_groups[0]["lr"] = rate * min(
                (step + 1) / 4, 1, 2 - 2 * step / len(plan)
            )
            (-run_batch(model, batch).logps.mean()).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            progress(step + 1, len(plan))
