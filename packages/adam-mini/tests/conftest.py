import os
import warnings

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is first imported.


# A kernel that "auto" gives up on would leave its tests passing on plain torch.
@pytest.fixture(autouse=True)
def _no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Adam-mini steps .*without its kernel")
        yield


def _backend(kind, device):
    if kind == "triton":
        return "triton" if device == "cuda" or not torch.cuda.is_available() else "auto"
    if kind == "kernel":
        return "numba" if device == "cpu" else "auto"
    return "torch"


@pytest.fixture(params=["torch", "kernel", "triton"])
def backend(request, device):
    """Each back end that serves this device. Without a GPU, Triton's kernels are interpreted."""
    return _backend(request.param, device)


@pytest.fixture(params=["kernel", "triton"])
def kernel(request, device):
    """The same, without plain torch."""
    return _backend(request.param, device)
