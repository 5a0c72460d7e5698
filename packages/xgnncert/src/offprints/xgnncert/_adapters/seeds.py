"""Seeding that leaves the global random state as it was."""

import hashlib
import random
from collections.abc import Generator
from contextlib import contextmanager

import numpy as np
import torch

from offprints.shared import torch_utils


def derived_seed(seed: int, number: int) -> int:
    """The seed of one hybrid or epoch."""
    return int.from_bytes(hashlib.shake_256(f"{seed} {number}".encode()).digest(4), "big")


@contextmanager
def seeded(seed: int, device: torch.device) -> Generator[None]:
    """Seed Python, NumPy and torch for code that takes no generator, and then restore them."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch_utils.seeded(seed, device):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
