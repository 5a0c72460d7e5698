"""The choices that functions and commands share. Nothing heavy is imported here."""

from typing import Literal

Indicator = Literal["matched", "mlp", "conv", "none"]
Optimizer = Literal["adamw", "adadelta"]
Reference = Literal["median", "mean-embedding", "mean-spectrum"]
Trigger = Literal["badnets", "blend", "wanet", "sig"]
