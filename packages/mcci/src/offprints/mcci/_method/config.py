"""The choices and the training settings. The command imports this, so it imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_float, check_int

Indicator = Literal["matched", "mlp", "conv", "none"]
Optimizer = Literal["adamw", "adadelta"]
Reference = Literal["median", "mean-embedding", "mean-spectrum"]
Trigger = Literal["badnets", "blend", "wanet", "sig"]


MOST_EPOCHS, MOST_IN_A_BATCH, MOST_CLASSES, LONGEST_SIDE = 10**5, 10**6, 10**5, 4096
DEFAULT_LEARNING_RATES = {"adamw": 0.005, "adadelta": 0.1}


@dataclass(frozen=True)
class TrainConfig:
    """The options of `fit`. Their names are stored in `train.json`."""

    epochs: int = 10
    batch_size: int = 64
    optimizer: Optimizer = "adamw"
    learning_rate: float | None = None
    backbone_learning_rate: float | None = None
    flip: bool | None = None
    seed: int = 0

    def check(self, *, frozen: bool) -> None:
        """Refuse options that are out of range, or that a frozen backbone would ignore."""
        check_int("epochs", self.epochs, below=MOST_EPOCHS + 1)
        check_int("batch_size", self.batch_size, least=4, below=MOST_IN_A_BATCH + 1)
        check_choice("optimizer", self.optimizer, Optimizer)
        for name in ("learning_rate", "backbone_learning_rate"):
            if (rate := getattr(self, name)) is not None:
                check_float(name, rate, above=0)
        if frozen and (self.flip or self.backbone_learning_rate):
            raise InputError(
                "A frozen backbone sees each image once and learns nothing. Leave out `flip` and "
                "`backbone_learning_rate`, or do not freeze it."
            )

    def learning_rate_factor(self, done: float) -> float:
        """The schedule: the share of the peak learning rate once `done` of the steps are over."""
        if self.optimizer == "adadelta":
            return 0.1 ** sum(done > milestone for milestone in (0.3, 0.6, 0.9))
        return done / 0.2 if done < 0.2 else (1 + math.cos(math.pi * (done - 0.2) / 0.8)) / 2
