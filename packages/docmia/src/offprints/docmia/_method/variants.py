"""The paper's three variants of what Adam optimises: a layer, a LoRA adapter, or the image."""

import math
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offprints.shared.errors import InputError

from .._adapters.hooks import parameter_slots, swap_parameters, trainable_copies
from .._adapters.local_model import DocQAModel, Example
from .._adapters.paths import TracedQuestion
from .config import Settings

_RANK, _LORA_DROPOUT = 8, 0.05
_MLP_OUTPUT_NAMES = ("down_proj", "fc2", "wo")


Initializer = Callable[[Example], TracedQuestion]


def choose_layer(model: Any, name: str | None) -> tuple[str, nn.Module]:
    """The named layer, or else the decoder's last feed-forward matrix. Adapters stay frozen."""
    layers = dict(model.named_modules())
    if name is None:
        decoder = set(model.get_decoder().modules())
        names = [x for x in layers if x.endswith(_MLP_OUTPUT_NAMES) and layers[x] in decoder]
        if not names:
            raise InputError("The last feed-forward matrix was not found. Name one as `layer`.")
        name = names[-1]
    layer: Any = layers.get(name := name.removeprefix("base_model.model."))
    if layer is None or not any(True for _ in layer.parameters()):
        nearest = get_close_matches(name, [x for x in layers if x], n=1, cutoff=0)[0]
        raise InputError(f"The model has no layer {name!r} with weights. One name is {nearest}.")
    layer = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    return name, layer


def initializer(qa_model: DocQAModel, layer: nn.Module | None, settings: Settings) -> Initializer:
    """A function that gives a question its own fresh copy of what the variant optimises."""
    if layer is None:
        return _image(qa_model)
    return _lora(layer, settings.seed) if settings.variant == "lora" else _layer(qa_model, layer)


def _layer(qa_model: DocQAModel, layer: nn.Module) -> Initializer:
    weights = list(layer.parameters())
    if not all(weight.is_floating_point() for weight in weights):
        raise InputError("The layer is quantised, so it cannot be moved. Load it in float32.")
    slots = parameter_slots(qa_model.model, weights)

    def initialize(example: Example) -> TracedQuestion:
        tensors = trainable_copies(weights)
        return TracedQuestion(example, tensors, lambda: swap_parameters(slots, tensors))

    return initialize


def _lora(layer: nn.Module, seed: int) -> Initializer:
    """The layer gains B A x, where A is Kaiming-uniform and B is zero."""
    if not isinstance(layer, nn.Linear):
        raise InputError(f"LoRA needs a linear layer, not a {type(layer).__name__}. Name another.")
    down, up = torch.empty(_RANK, layer.in_features), torch.zeros(layer.out_features, _RANK)
    nn.init.kaiming_uniform_(down, a=math.sqrt(5), generator=torch.Generator().manual_seed(seed))
    device, dtype = layer.weight.device, torch.promote_types(layer.weight.dtype, torch.float32)

    def initialize(example: Example) -> TracedQuestion:
        a, b = trainable_copies(matrix.to(device, dtype) for matrix in (down, up))

        def add(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            kept = F.dropout(inputs[0].to(dtype), _LORA_DROPOUT, module.training)
            return output + F.linear(F.linear(kept, a), b).to(output.dtype)

        return TracedQuestion(example, [a, b], lambda: layer.register_forward_hook(add))

    return initialize


def _image(qa_model: DocQAModel) -> Initializer:
    def initialize(example: Example) -> TracedQuestion:
        (pixels,) = trainable_copies(
            [example.inputs[qa_model.pixels_name].to(qa_model.model.device)]
        )
        return TracedQuestion(
            replace(example, inputs=example.inputs | {qa_model.pixels_name: pixels}), [pixels]
        )

    return initialize
