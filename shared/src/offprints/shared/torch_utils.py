"""Helpers for torch: change a module or the random state for a while, and hash tensors."""

import hashlib
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Packages that install without torch import this too.
    import torch


@contextmanager
def eval_mode(model: "torch.nn.Module") -> Generator[None]:
    """Switch dropout and batch statistics off, and then give each module its own mode back."""
    # A frozen TorchScript module has no `training`, and an exported one refuses `eval()`.
    modes = {module: module.training for module in model.modules() if hasattr(module, "training")}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def seeded(seed: int, device: "torch.device | None" = None) -> Generator[None]:
    """Seed torch on the CPU and on `device`, for layers that take no generator."""
    import torch

    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def frozen(model: "torch.nn.Module") -> Generator[None]:
    """Switch the weights' gradients off, and then back on for those that had them."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def at_least_float32(values: "torch.Tensor") -> "torch.Tensor":
    """Half-precision values in float32, and others as they are."""
    import torch

    return values.to(torch.promote_types(values.dtype, torch.float32))


def tensor_digest(parts: "Iterable[torch.Tensor | str]") -> str:
    """The SHA-256 of tensors' bytes and of texts, in order.

    Only the bytes of a tensor count. Where its shape or dtype can vary, put them in a text.
    """
    import torch

    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            digest.update(part.encode())
        else:
            digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
