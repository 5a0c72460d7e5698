"""Build the model for `gammascale sweep`, and load the user's Python functions."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from offprints.shared.cli.user_code import load_function
from offprints.shared.devices import check_memory
from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded

from .._adapters.precision import device_for, least_precise_dtype
from .._adapters.wrapper import check_module
from .._method.batches import MAX_HELD_OUT, Batch, Data, as_examples


def data_from_function(spec: str) -> Data:
    """Load FILE.py:NAME, and return its examples. If it draws batches, return the function."""
    function = load_function(spec, "--data")
    if _accepts_arguments(function, 0):
        with seeded(0):
            return _examples(_with_short_errors(function, f"--data {spec}")(), spec)
    if not _accepts_arguments(function, 2):
        raise InputError(f"--data {spec} must take nothing, or a size and a generator.")
    return _with_short_errors(function, f"--data {spec}")


def sizes_of(data: Data, source: str, *, regression: bool) -> tuple[int, int]:
    """The model's number of input features, and the number of outputs that the targets need."""
    drawn = data(MAX_HELD_OUT, torch.Generator().manual_seed(0)) if callable(data) else data
    inputs, targets = _examples(drawn, source)
    if not targets.is_floating_point():
        if regression:
            raise InputError(f"{source}: the targets are integers. For --regression, give floats.")
        return inputs[0].numel(), max(1, int(targets.max()) + 1)
    if targets[0].numel() == 1 and not targets.frac().any() and not regression:
        raise InputError(
            f"{source}: the targets are whole numbers stored as floats. If they are classes, store "
            "them as integers. If they are a quantity, add --regression."
        )
    return inputs[0].numel(), targets[0].numel()


def user_model(spec: str, sizes: tuple[int, int]) -> Callable[[], Any]:
    """A factory for --model, which names a module, or a function of nothing or of `sizes`."""
    with seeded(0):  # The file may build a module as it is run.
        found = load_function(spec, "--model")
    if isinstance(found, nn.Module):
        return lambda: found
    if not (_accepts_arguments(found, 2) or _accepts_arguments(found, 0)):
        raise InputError(f"--model {spec} must take nothing, or the numbers of inputs and outputs.")
    return partial(
        _with_short_errors(found, f"--model {spec}"),
        *(() if _accepts_arguments(found, 0) else sizes),
    )


def default_model(
    sizes: tuple[int, int], depth: int, width: int, device: torch.device, *, ignore_size: bool
) -> Callable[[], nn.Module]:
    """A factory for the default MLP, unless the eight copies that a sweep holds would not fit."""
    needed = 8 * 8 * width * (sum(sizes) + (depth - 2) * width)
    if not ignore_size:
        what = f"An MLP of depth {depth} and width {width:,} with {sizes[1]:,} outputs"
        check_memory(what, needed, device, advice="Make it smaller")
    return partial(mlp, *sizes, depth=depth, width=width)


def on_device(
    build: Callable[[], Any], device: torch.device, dtype: str | None
) -> Callable[[], nn.Module]:
    """Wrap a model factory, so that its module gets this device and any `dtype`."""

    def moved() -> nn.Module:
        check_module(module := build())
        module = module.to(getattr(torch, dtype)) if dtype else module
        return module.to(device_for(least_precise_dtype(module), device))

    return moved


def _examples(data: object, source: str) -> Batch:
    try:
        return as_examples(data)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _accepts_arguments(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _with_short_errors(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wrap a user's function, so that its exceptions become one-line errors."""

    def call(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(
                f"{name} raised {type(error).__name__}: {first_line(error)}"
            ) from error

    return call


def mlp(features: int, outputs: int, *, depth: int, width: int, bias: bool = True) -> nn.Sequential:
    """`depth` linear layers, with ReLU between them."""
    sizes = [features, *[width] * (depth - 1), outputs]
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(sizes):
        layers += [nn.Linear(fan_in, fan_out, bias=bias), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers[:-1])
