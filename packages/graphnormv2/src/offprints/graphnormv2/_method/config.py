"""The settings of the network that is probed or trained. Nothing heavy is imported here."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from cyclopts import Parameter

from offprints.shared.cli.options import up_to
from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import (
    check_choice,
    check_counts,
    check_float,
    check_int,
    check_limit,
)

NORMS = ("none", "batch", "pair", "graph", "graphnormv2", "orthonormal")
ARMS = ("none", "batch", "pair", "graph", "graphnormv2", "residual")
# Sizes far beyond real use, which the commands and the Python functions refuse.
MOST_WIDTH, MOST_DEPTH, MOST_K, MOST_SEEDS = 2**14, 10_000, 1000, 1000
_MOST_EPOCHS, _MOST_PER_BATCH = 10**5, 10**6

Layer = Literal["gcn", "gin", "gat"]


class Arm(NamedTuple):
    """One arm of a comparison: a norm, with or without an initial residual."""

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
        learning_rate: Adam's learning rate.
        weight_decay: The weight decay, on weight matrices only.
        dropout: Before the head and, for node labels, on the features.
        batch_size: Graphs in a step, for graph labels: 64 by default.
    """

    layer: Layer = "gcn"
    width: Annotated[int, up_to(MOST_WIDTH)] = 32
    k: Annotated[int, Parameter(name=["--k", "-k"]), up_to(MOST_K, least=0)] = 4
    alpha: float = 0.2
    epochs: Annotated[int, up_to(_MOST_EPOCHS)] = 100
    learning_rate: float = 0.005
    weight_decay: float = 5e-4
    dropout: float = 0.5
    batch_size: Annotated[int | None, up_to(_MOST_PER_BATCH)] = None

    def __post_init__(self) -> None:
        check_choice("layer", self.layer, Layer)
        check_counts(width=self.width, epochs=self.epochs)
        check_limit("width", self.width, MOST_WIDTH)
        check_limit("epochs", self.epochs, _MOST_EPOCHS)
        check_limit("k", check_int("k", self.k, least=0), MOST_K)
        check_float("alpha", self.alpha, least=0, most=1)
        check_float("learning_rate", self.learning_rate, above=0)
        check_float("weight_decay", self.weight_decay, least=0)
        check_float("dropout", self.dropout, least=0, below=1)
        if self.batch_size is not None:
            check_limit("batch_size", check_int("batch_size", self.batch_size), _MOST_PER_BATCH)
