"""What decides a network of the commands and its training. Nothing heavy is imported here."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from cyclopts import Parameter

from offprints.shared.errors import InputError
from offprints.shared.exports import public

NORMS = ("none", "batch", "pair", "graph", "graphnormv2", "orthonormal")
ARMS = ("none", "batch", "pair", "graph", "graphnormv2", "residual")

Layer = Literal["gcn", "gin", "gat"]


class Arm(NamedTuple):
    """A norm, with or without an initial residual."""

    norm: str
    residual: bool

    @classmethod
    def named(cls, name: str) -> "Arm":
        """From "batch", "residual" or "batch+residual"."""
        norm = "none" if name == "residual" else name.removesuffix("+residual")
        if norm not in NORMS:
            raise InputError(
                f"There is no norm {name!r}. Use {', '.join(NORMS)} or residual, or a norm with a "
                "residual, such as batch+residual."
            )
        return cls(norm, name.endswith("residual"))


@public
@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The network and its training, which all norms share.

    Args:
        layer: The kind of message passing.
        width: Features in each layer.
        k: GraphNormV2's number of eigenvalues.
        alpha: The weight of the initial residual, where there is one.
        epochs: Passes over the training set.
        learning_rate: Adam's.
        weight_decay: On weight matrices only.
        dropout: Before the head and, for node labels, on the features.
        batch_size: Graphs in a step, for graph labels: 64 by default.
    """

    layer: Layer = "gcn"
    width: int = 32
    k: Annotated[int, Parameter(name=["--k", "-k"])] = 4
    alpha: float = 0.2
    epochs: int = 100
    learning_rate: float = 0.005
    weight_decay: float = 5e-4
    dropout: float = 0.5
    batch_size: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "layer": (self.layer in ("gcn", "gin", "gat"), "gcn, gin or gat"),
            "width": (self.width >= 1, "at least 1"),
            "k": (self.k >= 0, "at least 0"),
            "alpha": (0 <= self.alpha <= 1, "from 0 to 1"),
            "epochs": (self.epochs >= 1, "at least 1"),
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "at least 0"),
            "dropout": (0 <= self.dropout < 1, "at least 0 and below 1"),
            "batch_size": (self.batch_size is None or self.batch_size >= 1, "at least 1"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} is {getattr(self, name)!r}. It must be {rule}.")
