"""Call the user's model: in batches, in eval mode, and with a check of what it returns."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode, full_precision

from .._math.goal import Array

T = TypeVar("T")
Model = Callable[[Tensor], Any]
Querying = Generator[Tensor, Array, T]
"""A search, or a part of one. It yields images, is sent their scores, and returns a `T`."""


def run_batched(model: Model, searches: Sequence[Querying[T]], batch_size: int) -> list[T]:
    """Run several searches to their end, with their queries in shared batches of the model."""
    answers: dict[int, Any] = dict.fromkeys(range(len(searches)))
    results: dict[int, T] = {}
    owner = getattr(model, "__self__", model)  # The module behind a bound method.
    evaluating = eval_mode(owner) if isinstance(owner, torch.nn.Module) else nullcontext()
    # The rounding of TF32 or autocast is larger than the probes' effect, and than the margin.
    with torch.no_grad(), full_precision(), evaluating, ExitStack() as first_call:
        first_call.enter_context(_refuse_training_mode())
        while True:
            waiting: dict[int, Tensor] = {}
            for index, answer in answers.items():
                try:
                    waiting[index] = searches[index].send(answer)
                except StopIteration as end:
                    results[index] = end.value
            if not waiting:
                return [results[index] for index in sorted(results)]
            images = torch.cat(list(waiting.values()))  # A copy, which the model may overwrite.
            scores = np.concatenate([query(model, part) for part in images.split(batch_size)])
            first_call.close()
            ends = np.cumsum([len(queries) for queries in waiting.values()])
            answers = dict(zip(waiting, np.split(scores, ends[:-1]), strict=True))


def query(model: Model, images: Tensor) -> Array:
    """The model's scores for one batch, in float64."""
    output = model(images)
    scores = getattr(output, "logits", output)
    if isinstance(scores, list):  # As a server's JSON gives them.
        with suppress(TypeError, ValueError):
            scores = np.array(scores, dtype=np.float64)
    if not isinstance(scores, Tensor | np.ndarray):
        raise InputError(
            f"The model returned a {type(output).__name__}. Return its scores alone, as a tensor, "
            "an array or equally long lists of numbers, with the classes in a fixed order."
        )
    if scores.ndim != 2 or len(scores) != len(images):
        raise InputError(
            f"The model gave shape {tuple(scores.shape)} for images of shape "
            f"{tuple(images.shape)}. It must give ({len(images)}, classes)."
        )
    if scores.shape[1] == 1:
        raise InputError(
            "The model gives one score. Wrap it in a function: for a binary logit z, return "
            "torch.cat([0 * z, z], dim=1), and for a probability p, 1 - p and p."
        )
    if isinstance(scores, Tensor):
        scores = scores.detach().cpu().double().numpy()
    return np.array(scores, dtype=np.float64)


def _refuse_training_mode() -> Any:
    """A context that refuses dropout or batch norm in training mode, before the layer runs.

    It is a global forward hook, since `eval_mode` cannot reach a network inside a function.
    """
    thread, layers = threading.get_ident(), torch.nn.modules

    def check(part: torch.nn.Module, _: tuple) -> None:
        drops = isinstance(part, layers.dropout._DropoutNd) and part.p > 0
        is_affected = drops or isinstance(part, layers.batchnorm._BatchNorm)
        if is_affected and part.training and threading.get_ident() == thread:
            raise InputError(
                f"The model runs a {type(part).__name__} in training mode, so its scores are not "
                "those of one image. Call `.eval()` on the network."
            )

    return layers.module.register_module_forward_pre_hook(check)
