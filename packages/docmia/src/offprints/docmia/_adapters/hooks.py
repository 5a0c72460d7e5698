"""Temporary changes to a model, each undone when its block ends. No weight is written to."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import eval_mode, full_precision

Slots = list[tuple[nn.Module, str, int]]  # A module, its parameter's name, and an index.


def parameter_slots(model: nn.Module, parameters: Sequence[Tensor]) -> Slots:
    """Where in the model each of these parameters is registered. A tied one has several slots."""
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    return [
        (module, name, indices[id(parameter)])
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(parameter) in indices
    ]


@contextmanager
def swap_parameters(slots: Slots, tensors: Sequence[Any]) -> Generator[None]:
    """Use `tensors` in place of the parameters, as `torch.func.functional_call` does for a call."""
    originals: list[Any] = [module._parameters[name] for module, name, _ in slots]
    try:
        for (module, name, index), parameter in zip(slots, originals, strict=True):
            module._parameters[name] = tensors[index].to(parameter.dtype)
        yield
    finally:
        for (module, name, _), parameter in zip(slots, originals, strict=True):
            module._parameters[name] = parameter


@contextmanager
def with_dropout(model: nn.Module, seed: int) -> Generator[None]:
    """Switch dropout on, with a forked and seeded RNG. Batch norms keep their statistics."""
    # Gradient checkpointing would rerun a layer in the backward pass, after `swap_parameters` has
    # put the original weights back.
    checkpointed: list[Any] = [
        m for m in model.modules() if getattr(m, "gradient_checkpointing", False)
    ]
    cards, accelerator = torch.accelerator.device_count(), torch.accelerator.current_accelerator()
    kind = accelerator.type if accelerator else "cuda"
    with eval_mode(model), torch.random.fork_rng(range(cards), device_type=kind):
        torch.manual_seed(seed)
        for module in model.modules():
            module.training = not getattr(module, "track_running_stats", False)
        try:
            for module in checkpointed:
                module.gradient_checkpointing = False
            yield
        finally:
            for module in checkpointed:
                module.gradient_checkpointing = True


@contextmanager
def in_float32(model: Any) -> Generator[None]:
    """Compute with float32 copies of any half-precision weights, without autocast or TF32.

    In half precision, a loss is rounded by more than a trace's tolerance.
    """
    tensors = (*model.parameters(), *model.buffers())
    halves = [(x, x.data) for x in tensors if x.dtype in (torch.float16, torch.bfloat16)]
    if halves and getattr(model, "is_quantized", False):
        raise InputError(
            "The model is quantised and computes in half precision, whose rounding stops a trace. "
            "Load it with dtype float32."
        )
    try:
        for tensor, data in halves:
            tensor.data = data.float()
        with full_precision():
            yield
    finally:
        for tensor, data in halves:
            tensor.data = data


class _Captured(Exception):
    """Aborts a forward pass, and carries a module's input out of it."""


def capture_input(module: nn.Module, run: Callable[[], object], *, keyword: str = "") -> Tensor:
    """Abort `run` when it reaches `module`, and return that call's first or `keyword` argument."""

    def stop(_: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        raise _Captured(keywords[keyword] if keyword else arguments[0])

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            run()
        except _Captured as captured:
            return captured.args[0]
    raise RuntimeError(f"the model never called its {type(module).__name__}")


def trainable_copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Leaf copies that require gradients, in float32 or wider."""
    return [
        tensor.detach()
        .to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        .requires_grad_()
        for tensor in tensors
    ]
