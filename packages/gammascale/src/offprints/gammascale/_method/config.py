"""The settings of a training run, for Python and the commands. Nothing heavy is imported here."""

import math
from dataclasses import dataclass
from typing import Annotated

from offprints.shared.cli.options import up_to
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int, check_limit

from .._math.choices import FanIn, Init, Loss, Optimizer
from .._math.limits import MOST_PER_BATCH, MOST_STEPS


def decades(low: float, high: float, per_decade: int) -> tuple[float, ...]:
    """A logarithmic grid from `low` to `high`, with at least `per_decade` points in a decade."""
    start, span = math.log10(low), math.log10(high) - math.log10(low)
    gaps = max(1, math.ceil(span * per_decade - 1e-9))
    inner = (10 ** (start + span * index / gaps) for index in range(1, gaps))
    return tuple(dict.fromkeys((low, *inner, high)))


@public
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How each run is trained.

    Args:
        loss: mse is half the squared error, summed over the outputs. Classes are one-hot.
        optimizer: Plain SGD, sign descent or Adam, at a constant rate.
        steps: Steps of each run. Large γ needs more.
        batch_size: Examples in a step.
        noise: The standard deviation of fresh Gaussian noise on each batch's inputs, which makes
            a small data set more like an endless one.
        held_out: The share of the examples on which runs are judged, up to 2,000 examples.
        init: keep the model's own weights, or draw the paper's.
        single_rate: Give all weights the same rate, instead of one for each layer.
        readout: The name of the layer that gives the output: by default the last linear or
            convolutional one.
        fan_in: What a convolution's fan-in counts: its whole kernel, or only its channels, as in
            the authors' code.
    """

    loss: Loss = "mse"
    optimizer: Optimizer = "sgd"
    steps: Annotated[int, up_to(MOST_STEPS)] = 1000
    batch_size: Annotated[int, up_to(MOST_PER_BATCH)] = 16
    noise: float = 0.0
    held_out: float = 0.2
    init: Init = "keep"
    single_rate: bool = False
    readout: str | None = None
    fan_in: FanIn = "kernel"

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, Loss)
        check_choice("optimizer", self.optimizer, Optimizer)
        check_choice("init", self.init, Init)
        check_choice("fan_in", self.fan_in, FanIn)
        for name, most in (("steps", MOST_STEPS), ("batch_size", MOST_PER_BATCH)):
            object.__setattr__(self, name, check_int(name, getattr(self, name)))
            check_limit(name, getattr(self, name), most)
        if self.noise != 0:
            object.__setattr__(self, "noise", check_float("noise", self.noise, above=0))
        held_out = check_float("held_out", self.held_out, above=0, below=1)
        object.__setattr__(self, "held_out", held_out)
        if self.single_rate and self.init == "keep" and self.fan_in != "kernel":
            raise InputError("`fan_in` has no effect on kept weights at one rate. Leave it out.")


def check_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise InputError(f"`recipe` is a {type(recipe).__name__}. Give a `Recipe`.")
