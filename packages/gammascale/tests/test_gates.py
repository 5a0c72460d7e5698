"""No exponent without evidence, and no absurd size."""

from pathlib import Path

import numpy as np
import pytest
from torch import nn

from offprints.gammascale import Recipe, sweep, toy_descent
from offprints.gammascale._cli.app import app, main
from testkit.gates import gate_contract

FLAGS = (
    "--depth 2 --width 8 --init paper --steps 50 --seeds 1 --gammas 1e-4 1e-2 "
    "--gammas-per-decade 1 --rates-per-decade 0"
)


def examples_case(case, request):
    inputs, classes = (tensor.numpy() for tensor in request.getfixturevalue("blobs"))
    count = {"empty": 0, "tiny": 4}.get(case)
    np.savez("data.npz", x=inputs[:count] * (case != "constant"), y=classes[:count])
    if case == "unreadable":
        Path("data.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    return "data.npz", *FLAGS.split()


test_contract = gate_contract(app, main, {"sweep": examples_case})


def test_absurd_sizes_are_refused(blobs):
    grid = np.geomspace(1e-3, 1e3, 5000)
    for call in (
        lambda: Recipe(steps=10**10),
        lambda: Recipe(batch_size=10**10),
        lambda: sweep(nn.Linear(8, 4), blobs, seeds=range(10**10)),
        lambda: sweep(nn.Linear(8, 4), blobs, gammas=grid, learning_rates=grid),
        lambda: toy_descent(0.1, gamma=1, depth=2, steps=10**10),
    ):
        with pytest.raises(ValueError, match="the limit is"):
            call()
