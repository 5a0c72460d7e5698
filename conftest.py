"""Fixtures and options for every package's tests. Nothing here imports torch until it is used."""

import gc
import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail if there is no CUDA device")


def pytest_configure(config):
    if config.getoption("--require-cuda") and "cuda" not in _devices():
        raise pytest.UsageError("--require-cuda was given, but torch finds no CUDA device.")


def pytest_collection_finish():
    gc.freeze()  # Trainers collect garbage often, and would walk all that torch imported each time.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks, at length.


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on each device present."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", _devices())


def _devices():
    import torch

    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
