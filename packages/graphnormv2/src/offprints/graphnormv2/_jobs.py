"""From loaded files and options to the calls that the commands make."""

import inspect
import logging
from typing import Literal

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from offprints.shared.cli.user_code import load_function
from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded

from ._basis import Kind
from ._files import Loaded
from ._network import MEASURED_OPERATOR, Block, Network, Source
from ._operator import OperatorName
from ._options import Arm, Recipe
from ._probe import Probe, probe
from ._supply import layers_of
from ._training import MASKS
from ._transform import AddSpectralBasis

logger = logging.getLogger(__name__)


def as_data(loaded: Loaded) -> Data:
    """Nodes without features get a 1 and the logarithm of their degree."""
    arrays = {
        "edge_index": loaded.edges,
        "edge_weight": loaded.weights,
        "x": loaded.features,
        "y": loaded.labels,
        "batch": loaded.owner,
    }
    if loaded.parts is not None:
        arrays |= {mask: loaded.parts == part for part, mask in enumerate(MASKS)}
    tensors = {name: torch.from_numpy(own) for name, own in arrays.items() if own is not None}
    if loaded.features is None:
        logger.warning("There are no features, so each node gets a 1 and its log-degree.")
        degrees = torch.bincount(tensors["edge_index"][0], minlength=loaded.nodes)
        tensors["x"] = torch.stack([torch.ones(loaded.nodes), degrees.log1p()], dim=1)
    floats = {name: own.float() for name, own in tensors.items() if own.is_floating_point()}
    if not all(own.isfinite().all() for own in floats.values()):
        raise InputError("A feature or weight is too large for float32. Scale it down.")
    return Data(**(tensors | floats))


def on_device(data: Data, name: str) -> Data:
    """Move the graph, or say why not."""
    try:
        return data.to(name)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {name} cannot be used: {first_line(error)}") from error


def probe_untrained(
    data: Data,
    norm: str,
    depth: int,
    recipe: Recipe,
    activation: Literal["relu", "none"],
    seed: int,
) -> Probe:
    """Probe the blocks of a new network, in float64, so that a collapse can be followed far."""
    data = data.clone().update({"x": data["x"].double()})
    arm, source = Arm.named(norm), Source(data, recipe)
    with seeded(seed, torch.device("cpu")):
        network = Network(source, arm, depth, recipe, activation=activation)
    found = probe(
        network,
        data,
        layers=[Block],
        operator=MEASURED_OPERATOR[recipe.layer],
        call=lambda: network(source.inputs(arm)),
        batch_statistics=True,
    )
    return Probe(tuple(str(number) for number in range(1, depth + 1)), found.measures)


def probe_own(
    data: Data,
    spec: str,
    layers: tuple[str, ...],
    operator: OperatorName,
    kind: Kind | None,
    seed: int,
) -> Probe:
    """Probe the user's model. One with `GraphNormV2` layers is given their basis."""
    with seeded(seed, torch.device("cpu")):
        model = _load_model(spec, data["x"].shape[1])
    if norms := layers_of(model):
        data = AddSpectralBasis(norms[0].k, operator=operator, kind=kind or "anchored")(data)
    elif kind:
        raise InputError(f"--kind is for GraphNormV2 layers, and {spec} has none. Leave it out.")
    like = next(model.parameters(), data["x"])
    data = data.apply(lambda own: own.to(like if own.is_floating_point() else like.device))
    # Running statistics that have never seen a batch would normalise nothing.
    is_new = any(getattr(each, "num_batches_tracked", None) == 0 for each in model.modules())
    chosen = layers or [MessagePassing]
    try:
        return probe(model, data, layers=chosen, operator=operator, batch_statistics=is_new)
    except RuntimeError as error:
        raise InputError(
            f"--model {spec} fails on this graph, whose nodes have {data['x'].shape[1]} features: "
            f"{first_line(error)}"
        ) from error


def _load_model(spec: str, features: int) -> nn.Module:
    model = load_function(spec, "--model")
    if not isinstance(model, nn.Module):
        parameters = inspect.signature(model).parameters.values()
        needed = [each for each in parameters if each.default is each.empty]
        model = model(*[features] * len(needed)) if len(needed) < 2 else None
    if not isinstance(model, nn.Module):
        raise InputError(
            f"--model {spec} must be a torch module, or a function that returns one and "
            "takes nothing or the number of features."
        )
    return model
