"""The paper's three things for Adam to move: a layer, an adapter on it, or the image."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offprints.shared.errors import InputError

from ._borrow import float_copies, slots_of, swapped
from ._reader import Example, Reader
from ._settings import Settings

_RANK, _LORA_DROPOUT = 8, 0.05
_LAST_MATRICES = ("down_proj", "fc2", "wo")


@dataclass(frozen=True)
class Learner:
    """A question, with its own copy of what is moved. The model uses it inside `applied()`."""

    example: Example
    tensors: list[Tensor]
    applied: Callable[[], AbstractContextManager[Any]] = nullcontext


Start = Callable[[Example], Learner]


def choose_layer(model: Any, name: str | None) -> tuple[str, nn.Module]:
    """The named layer, or else the decoder's last feed-forward matrix. Adapters stay frozen."""
    layers = dict(model.named_modules())
    if name is None:
        decoder = set(model.get_decoder().modules())
        names = [x for x in layers if x.endswith(_LAST_MATRICES) and layers[x] in decoder]
        if not names:
            raise InputError("The last feed-forward matrix was not found. Name one as `layer`.")
        name = names[-1]
    layer: Any = layers.get(name := name.removeprefix("base_model.model."))
    if layer is None or not any(True for _ in layer.parameters()):
        nearest = get_close_matches(name, [x for x in layers if x], n=1, cutoff=0)[0]
        raise InputError(f"The model has no layer {name!r} with weights. One name is {nearest}.")
    layer = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    return name, layer


def starter(reader: Reader, layer: nn.Module | None, settings: Settings) -> Start:
    """What gives each question the same fresh start."""
    if layer is None:
        return _image(reader)
    return _lora(layer, settings.seed) if settings.variant == "lora" else _layer(reader, layer)


def _layer(reader: Reader, layer: nn.Module) -> Start:
    weights = list(layer.parameters())
    if not all(each.is_floating_point() for each in weights):
        raise InputError("The layer is quantised, so it cannot be moved. Load it in float32.")
    slots = slots_of(reader.model, weights)

    def start(example: Example) -> Learner:
        tensors = float_copies(weights)
        return Learner(example, tensors, lambda: swapped(slots, tensors))

    return start


def _lora(layer: nn.Module, seed: int) -> Start:
    """The layer gains B A x, where A is Kaiming-uniform and B is zero."""
    if not isinstance(layer, nn.Linear):
        raise InputError(f"LoRA needs a linear layer, not a {type(layer).__name__}. Name another.")
    down, up = torch.empty(_RANK, layer.in_features), torch.zeros(layer.out_features, _RANK)
    nn.init.kaiming_uniform_(down, a=math.sqrt(5), generator=torch.Generator().manual_seed(seed))
    device, dtype = layer.weight.device, torch.promote_types(layer.weight.dtype, torch.float32)

    def start(example: Example) -> Learner:
        a, b = float_copies(each.to(device, dtype) for each in (down, up))

        def add(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            kept = F.dropout(inputs[0].to(dtype), _LORA_DROPOUT, module.training)
            return output + F.linear(F.linear(kept, a), b).to(output.dtype)

        return Learner(example, [a, b], lambda: layer.register_forward_hook(add))

    return start


def _image(reader: Reader) -> Start:
    def start(example: Example) -> Learner:
        (pixels,) = float_copies([example.inputs[reader.pixels].to(reader.model.device)])
        return Learner(replace(example, inputs=example.inputs | {reader.pixels: pixels}), [pixels])

    return start
