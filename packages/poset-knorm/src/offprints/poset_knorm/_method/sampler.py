"""The choice of an exact sampler, from the poset alone, and simulated noise from it."""

from collections.abc import Iterator
from random import Random
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

from .._math.ball import depths, noise_in_simplex
from .._math.order import Order, Simplex
from .decomposition import Decomposition
from .insertion import Rejection

SamplerName = Literal["auto", "counting", "rejection"]
ExactSampler = Decomposition | Rejection

# Insertions for one draw by rejection. A million take about a second.
_USUAL_COST, _HIGHEST_COST = 20_000, 10_000_000
_BATCH = 200_000  # Coordinates that are simulated at once.


class Sampler(Protocol):
    order: Order

    def draw(self, rng: Random) -> Simplex: ...


def exact_sampler(order: Order, choice: SamplerName = "auto") -> ExactSampler:
    """Counting if it can be done, or else rejection, or else counting with fewer relations."""
    check_choice("sampler", choice, SamplerName)
    if choice == "rejection":
        if (rejection := Rejection(order)).cost > _HIGHEST_COST:
            raise InputError(
                f"Rejection would take over {_HIGHEST_COST:,} insertions for one draw from this "
                "poset. Use the sampler 'auto'."
            )
        return rejection
    counting = Decomposition(order)
    if counting.order is order:
        return counting
    if choice == "counting":
        raise InputError("This poset has too many states to count. Use the sampler 'auto'.")
    return rejection if (rejection := Rejection(order)).cost <= _USUAL_COST else counting


def simulated_depths(sampler: Sampler, size: int, seed: int) -> Iterator[NDArray]:
    """The depths of `size` simplices, in batches."""
    rng, step = Random(seed), max(1, _BATCH // len(sampler.order))
    for start in range(0, size, step):
        yield depths(sampler.order, [sampler.draw(rng) for _ in range(min(step, size - start))])


def simulated_noise(sampler: Sampler, size: int, seed: int) -> NDArray:
    """Noise at ε = 1 in floating point, shape `(size, n)`. It must never be added to counts."""
    rng, count = np.random.default_rng(seed), len(sampler.order)
    batches = [
        noise_in_simplex(depth, rng.standard_exponential((depth.shape[1], count + 2)))[:, :-1]
        for depth in simulated_depths(sampler, size, seed)
    ]
    return np.concatenate([np.empty((0, count)), *batches])
