"""Use a torch module's mode, or the global random state, and give it back as it was."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Packages that install without torch import this too.
    import torch


@contextmanager
def evaluating(model: "torch.nn.Module") -> Generator[None]:
    """Switch dropout and batch statistics off, and then give each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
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
