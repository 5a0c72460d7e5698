"""The demo: pre-train a small Llama on characters, with AdamW and with Adam-mini."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from transformers import LlamaConfig, LlamaForCausalLM

from offprints.shared.progress import note, tracker
from offprints.shared.torch_utils import seeded

from .._method.optimizer import AdamMini
from .._method.plan import plan

ADAMW, ADAM_MINI = "AdamW", "Adam-mini"
BETAS = (0.9, 0.95)

# From a model, its parameter groups and a learning rate, the optimisers that share its parameters.
MakeOptimizers = Callable[[nn.Module, list[dict[str, Any]], float], list[torch.optim.Optimizer]]

_HEAD_SIZE = 32
_CURVE_POINTS = 10
_CURVE_WINDOWS = 128  # Windows of held-out text for a point of the curve. The final loss uses all.


@dataclass(frozen=True)
class Recipe:
    """The sizes of the model and of its training."""

    width: int
    layers: int
    steps: int
    batch: int = 12
    context: int = 64


@dataclass(frozen=True)
class Run:
    """One training run. Losses are in nats a character, on held-out text."""

    optimizer: str
    lr: float
    seed: int
    loss: float
    curve: list[tuple[int, float]]
    weights: int
    state_bytes: int
    step_seconds: float


def pretrain(
    text: str,
    recipe: Recipe,
    name: str,
    make: MakeOptimizers,
    *,
    lr: float,
    seed: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Run:
    """Train on 90% of `text` with what `make` returns. The seed fixes weights and batches."""
    alphabet = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([alphabet[character] for character in text])
    train, rest = tokens.tensor_split([len(tokens) * 9 // 10])
    windows = train.unfold(0, recipe.context + 1, 1)
    held_out = rest.unfold(0, recipe.context + 1, recipe.context)
    sample = held_out[:: max(1, len(held_out) // _CURVE_WINDOWS)]

    model, batches = _llama(recipe, len(alphabet), seed), torch.Generator().manual_seed(seed)
    optimizers = make(model, _groups(model), lr)
    warm_up = max(1, recipe.steps // 20)

    def share_of_rate(t: int) -> float:
        return min((t + 1) / warm_up, (recipe.steps - t) / (recipe.steps - warm_up))

    schedules = [LambdaLR(optimizer, share_of_rate) for optimizer in optimizers]
    curve, seconds = [], []
    for step in range(1, recipe.steps + 1):
        batch = windows[torch.randint(len(windows), (recipe.batch,), generator=batches)]
        _loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        start = time.perf_counter()
        for optimizer in optimizers:
            optimizer.step()
        seconds.append(time.perf_counter() - start)
        model.zero_grad()
        for schedule in schedules:
            schedule.step()
        if step % max(1, recipe.steps // _CURVE_POINTS) == 0:
            curve.append((step, _held_out_loss(model, sample)))
        progress(step, recipe.steps)

    weights = sum(parameter.numel() for parameter in model.parameters())
    loss, step_seconds = _held_out_loss(model, held_out), statistics.median_high(seconds)
    return Run(
        name, lr, seed, loss, curve, weights, sum(map(state_bytes, optimizers)), step_seconds
    )


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The size of the tensors that an optimiser holds."""
    return sum(_bytes(value) for state in optimizer.state.values() for value in state.values())


def _bytes(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):  # A subclass, such as a quantised tensor.
        return sum(_bytes(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return value.nbytes if isinstance(value, Tensor) else 0


def _llama(recipe: Recipe, characters: int, seed: int) -> nn.Module:
    sizes: dict[str, Any] = {
        "vocab_size": characters,
        "hidden_size": recipe.width,
        "intermediate_size": recipe.width * 11 // 4,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": recipe.width // _HEAD_SIZE,
    }
    with seeded(seed):
        return LlamaForCausalLM(LlamaConfig(**sizes))


def _groups(model: nn.Module) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(input_ids=windows[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def _held_out_loss(model: nn.Module, windows: Tensor) -> float:
    return sum(_loss(model, part).item() * len(part) for part in windows.split(32)) / len(windows)


RECIPE = Recipe(width=128, layers=2, steps=600)
RATE = 1e-3  # The default of both optimisers.
OPTIMIZERS: dict[str, MakeOptimizers] = {
    ADAMW: lambda model, groups, lr: [torch.optim.AdamW(groups, lr, BETAS, fused=True)],
    ADAM_MINI: lambda model, groups, lr: [AdamMini(groups, lr, BETAS, plan=plan(model))],
}


def compare(seed: int) -> list[Run]:
    """Train on Python's manual with each optimiser, from the same weights, batches and rate."""
    # The topics repeat one another, and a held-out line must not have been trained on.
    lines = (" ".join(line.split()) for topic in topics.values() for line in topic.splitlines())
    text, runs = "\n".join(dict.fromkeys(lines)), []
    for name, make in OPTIMIZERS.items():
        note(f"Training with {name}.")
        with tracker(name) as progress:
            runs.append(pretrain(text, RECIPE, name, make, lr=RATE, seed=seed, progress=progress))
    return runs
