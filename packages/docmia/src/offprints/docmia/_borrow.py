"""Changes to a model that last for a `with` block. Its weights are never written to."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.torch_utils import eval_mode

Slots = list[tuple[nn.Module, str, int]]


def slots_of(model: nn.Module, parameters: Sequence[Tensor]) -> Slots:
    """Each module and name under which these parameters stand. A tied one has several."""
    places = {id(each): index for index, each in enumerate(parameters)}
    return [
        (module, name, places[id(each)])
        for module in model.modules()
        for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(each) in places
    ]


@contextmanager
def swapped(slots: Slots, tensors: Sequence[Any]) -> Generator[None]:
    """Let tensors stand in for parameters, as `torch.func.functional_call` does for one call."""
    found: list[Any] = [module._parameters[name] for module, name, _ in slots]
    try:
        for (module, name, index), parameter in zip(slots, found, strict=True):
            module._parameters[name] = tensors[index].to(parameter.dtype)
        yield
    finally:
        for (module, name, _), parameter in zip(slots, found, strict=True):
            module._parameters[name] = parameter


@contextmanager
def at_rest(model: nn.Module) -> Generator[None]:
    """Switch off dropout and all gradients."""
    learning = [each for each in model.parameters() if each.requires_grad]
    try:
        for each in learning:
            each.requires_grad_(False)
        with eval_mode(model):
            yield
    finally:
        for each in learning:
            each.requires_grad_(True)


@contextmanager
def with_dropout(model: nn.Module, seed: int) -> Generator[None]:
    """Training mode, on a random stream of its own. Batch norms keep their statistics."""
    # A checkpointed layer would run again in the backward pass, after the stand-ins have left.
    saving: list[Any] = [m for m in model.modules() if getattr(m, "gradient_checkpointing", False)]
    with eval_mode(model), torch.random.fork_rng(range(torch.accelerator.device_count())):
        torch.manual_seed(seed)
        for module in model.modules():
            module.training = not getattr(module, "track_running_stats", False)
        try:
            for module in saving:
                module.gradient_checkpointing = False
            yield
        finally:
            for module in saving:
                module.gradient_checkpointing = True


class _Arrived(Exception):
    pass


def input_of(module: nn.Module, run: Callable[[], object], *, keyword: str = "") -> Tensor:
    """Stop `run` where it calls `module`, and give the first or the `keyword` argument."""

    def stop(_: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        raise _Arrived(keywords[keyword] if keyword else arguments[0])

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            run()
        except _Arrived as arrival:
            return arrival.args[0]
    raise RuntimeError(f"the model never called its {type(module).__name__}")


def float_copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copies for Adam to move, in float32 or wider."""
    return [
        each.detach().to(torch.promote_types(each.dtype, torch.float32), copy=True).requires_grad_()
        for each in tensors
    ]
