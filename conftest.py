"""Fixtures and options for every package's tests. Nothing here imports torch until it is used."""

import gc
import os

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests that take `device` on CUDA")


def pytest_configure(config):
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Commands would take a card, and bfloat16 on it.
        return
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError("--cuda was given, but torch finds no CUDA device.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--cuda"):
        items[:] = [item for item in items if "device" in getattr(item, "fixturenames", ())]


def pytest_collection_finish():
    gc.freeze()  # Trainers collect garbage often, and would walk all that torch imported each time.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks, at length.


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cuda" if metafunc.config.getoption("--cuda") else "cpu"])
