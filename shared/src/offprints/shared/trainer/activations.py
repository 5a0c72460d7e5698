"""Recompute layers in the backward pass only as far as memory needs it.

TRL's default recomputes all of them, which adds a third to the policy's work even where the
activations would fit many times over. The gradients are the same either way.
"""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import free_memory

# What a Llama-like layer keeps for the backward pass, in float32, per token and hidden unit.
ACTIVATION_BYTES = 110
_HOOK = "_gradient_checkpointing_func"  # Through which Transformers checkpoints each layer.


def is_checkpointing_open(config: Any) -> bool:
    """Whether the user has said nothing about it. Ask before TRL fills its default in."""
    names = (f"{kind}_checkpointing" for kind in ("gradient", "activation"))
    given = (getattr(config, name + end, None) for name in names for end in ("", "_kwargs"))
    return all(value is None for value in given) and not config.activation_offloading


class KeptActivations:
    """Lets the checkpointed layers of a model keep their activations in half the spare memory."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device, self._layers = device, [m for m in model.modules() if _HOOK in vars(m)]
        self._trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)

    @contextmanager
    def for_one_pass(self) -> Generator[None]:
        """Measure anew, since batches differ in size."""
        # The gradients may be still to come, and the optimiser's two moments too.
        allowance = _Allowance(self._device, reserved=3 * self._trained)
        before = {layer: vars(layer)[_HOOK] for layer in self._layers}
        try:
            for layer, checkpoint in before.items():
                vars(layer)[_HOOK] = partial(allowance.run, checkpoint)
            yield
        finally:
            for layer, checkpoint in before.items():
                vars(layer)[_HOOK] = checkpoint


class _Allowance:
    """The bytes that layers may still keep. The first layer shows what one takes."""

    def __init__(self, device: torch.device, reserved: int) -> None:
        self._device, self._reserved = device, reserved
        self._left: float | None = None
        self._cost = 0.0

    def run(self, checkpoint: Callable, layer: Callable, *arguments: Any, **options: Any) -> Any:
        """Call a layer, or have it checkpointed."""
        if not (torch.is_grad_enabled() and arguments and isinstance(arguments[0], Tensor)):
            return checkpoint(layer, *arguments, **options)
        if self._left is None:
            before, estimate = self._spare(), ACTIVATION_BYTES * arguments[0].numel()
            self._left = (before - self._reserved) / 2
            self._cost = 4 * estimate  # Experts and eager attention take more.
            if self._cost <= self._left:
                output = layer(*arguments, **options)
                self._cost = max(estimate, before - self._spare())
                self._left -= self._cost
                return output
        if self._cost > self._left:
            return checkpoint(layer, *arguments, **options)
        self._left -= self._cost
        return layer(*arguments, **options)

    def _spare(self) -> float:
        """What is free, with what torch holds on a card and does not use."""
        device, free = self._device, free_memory(self._device)
        if device.type != "cuda":
            return free
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
