import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is first imported.


@pytest.fixture(params=["torch", "kernel", "triton"])
def backend(request, device):
    """Each back end that serves this device. Without a GPU, Triton's kernels are interpreted."""
    if request.param == "triton":
        return "triton" if device == "cuda" or not torch.cuda.is_available() else "auto"
    if request.param == "kernel":
        return "numba" if device == "cpu" else "auto"
    return "torch"
