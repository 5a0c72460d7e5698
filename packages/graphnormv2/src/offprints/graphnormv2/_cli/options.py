"""Groups of flags."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

from offprints.shared.cli.options import Switch, up_to

from .._method.config import MOST_DEPTH, MOST_WIDTH, Layer

Words = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Untrained:
    """The new network that is probed unless there is a --model.

    Args:
        norm: none (the default), batch, pair, graph, graphnormv2, orthonormal or residual, or a
            norm with a residual, such as batch+residual.
        layer: The kind of message passing: gcn by default.
        depth: 32 layers by default.
        width: Features in each layer: 32 by default.
        activation: The activation function: relu by default.
        ignore_size: Start even if the network seems too large for this machine.
    """

    norm: str | None = None
    layer: Layer | None = None
    depth: Annotated[int | None, up_to(MOST_DEPTH)] = None
    width: Annotated[int | None, up_to(MOST_WIDTH)] = None
    activation: Literal["relu", "none"] | None = None
    ignore_size: Switch = False


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class UserModel:
    """The user's model.

    Args:
        model: FILE.py:NAME, where NAME is your model, or a function that returns it and takes
            nothing or the number of features. The file is run.
        layers: With --model, the names of the modules to measure. By default all of PyG's
            message-passing layers.
        operator: With --model, its message passing: gcn by default.
        kind: With --model, the basis of its GraphNormV2 layers: anchored by default.
    """

    model: str | None = None
    layers: Words = ()
    operator: Literal["gcn", "adjacency", "mean"] | None = None
    kind: Literal["anchored", "orthonormal"] | None = None
