"""Where the commands compute. A certificate needs a hybrid to get the same answer every time."""

import os
from collections.abc import Generator
from contextlib import contextmanager

import torch

from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError


@contextmanager
def repeatable_device(name: str | None, dtype: str) -> Generator[torch.device]:
    """The device of --device, with kernels that sum a node's messages in a fixed order."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Older cuBLAS needs it for that.
    device = choose_device(name, dtype=dtype)
    if device.type == "mps":
        if name not in (None, "auto"):
            raise InputError("MPS sums in no fixed order, which voids a certificate. Give cpu.")
        device = torch.device("cpu")
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    if device.type != "cpu":
        torch.use_deterministic_algorithms(True)
    try:
        yield device
    finally:
        if device.type != "cpu":
            torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
