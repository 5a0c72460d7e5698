"""The settings on which the formulas depend. Nothing heavy is imported here."""

from typing import Literal

Loss = Literal["mse", "cross-entropy"]
Optimizer = Literal["sgd", "sign", "adam"]
Init = Literal["keep", "paper"]
FanIn = Literal["kernel", "channels"]
