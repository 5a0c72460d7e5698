"""The model and the data that a command line names."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded

from ._batches import MOST_HELD_OUT, Batch, Data, as_examples
from ._networks import mlp
from ._wrapper import check_module

logger = logging.getLogger(__name__)


def data_from_function(spec: str) -> Data:
    """The examples that it returns or, if it takes a size and a generator, the function itself."""
    function = load_function(spec, "--data")
    if _takes(function, 0):
        with seeded(0):
            return _examples(_guarded(function, f"--data {spec}")(), spec)
    if not _takes(function, 2):
        raise InputError(f"--data {spec} must take nothing, or a size and a generator.")
    return _guarded(function, f"--data {spec}")


def sizes_of(data: Data, source: str) -> tuple[int, int]:
    """The numbers in one input, and the outputs that the targets call for."""
    drawn = data(MOST_HELD_OUT, torch.Generator().manual_seed(0)) if callable(data) else data
    inputs, targets = _examples(drawn, source)
    if not targets.is_floating_point():
        return inputs[0].numel(), max(1, int(targets.max()) + 1)
    if targets[0].numel() == 1 and not targets.frac().any():
        logger.warning(
            "%s: the targets are whole numbers stored as floats, and are fitted as a quantity. If "
            "they are classes, store them as integers.",
            source,
        )
    return inputs[0].numel(), targets[0].numel()


def own_model(spec: str, sizes: tuple[int, int]) -> Callable[[], Any]:
    """A factory, from one that takes nothing or the two sizes, or from a module."""
    with seeded(0):  # The file may build a module as it is run.
        found = load_function(spec, "--model")
    if isinstance(found, nn.Module):
        return lambda: found
    if not (_takes(found, 2) or _takes(found, 0)):
        raise InputError(f"--model {spec} must take nothing, or the numbers of inputs and outputs.")
    return partial(_guarded(found, f"--model {spec}"), *(() if _takes(found, 0) else sizes))


def new_model(
    sizes: tuple[int, int], depth: int, width: int, *, ignore_size: bool
) -> Callable[[], nn.Module]:
    """The MLP. A sweep holds about eight copies of its weights."""
    needed = 8 * 8 * width * (sum(sizes) + (depth - 2) * width)
    if needed > (there := psutil.virtual_memory().total) and not ignore_size:
        raise InputError(
            f"An MLP of depth {depth} and width {width:,} with {sizes[1]:,} outputs needs about "
            f"{needed / 2**30:,.0f} GiB, and there are {there / 2**30:.0f}. Make it smaller, or "
            "pass --ignore-size."
        )
    return partial(mlp, *sizes, depth=depth, width=width)


def on_device(build: Callable[[], Any], device: str) -> Callable[[], nn.Module]:
    """The factory, with its module moved."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {device} cannot be used ({first_line(error)}).") from error

    def moved() -> nn.Module:
        check_module(module := build())
        return module.to(device)

    return moved


def _examples(data: object, source: str) -> Batch:
    try:
        return as_examples(data)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _guarded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise InputError(
                f"{name} raised {type(error).__name__}: {first_line(error)}"
            ) from error

    return call
