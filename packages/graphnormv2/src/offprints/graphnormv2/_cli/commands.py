"""The work behind the commands `probe` and `compare`."""

import inspect
import logging
from typing import Literal

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from offprints.shared.cli.user_code import load_function
from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import seeded

from .._adapters.network import MEASURED_OPERATOR, Block, GraphSource, Network
from .._adapters.probe import probe
from .._adapters.supply import graphnormv2_layers
from .._adapters.trainer import MASKS
from .._adapters.transform import AddSpectralBasis
from .._math.operator import OperatorName
from .._method.basis import Kind
from .._method.config import Arm, Recipe
from .._method.result import Probe
from .inputs import GraphArrays

logger = logging.getLogger(__name__)


def as_data(graph: GraphArrays) -> Data:
    """The graph as PyG's `Data`. Without features, a node gets a 1 and its log-degree."""
    arrays = {
        "edge_index": graph.edges,
        "edge_weight": graph.weights,
        "x": graph.features,
        "y": graph.labels,
        "batch": graph.graph_ids,
    }
    if graph.splits is not None:
        arrays |= {mask: graph.splits == part for part, mask in enumerate(MASKS)}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
    if graph.features is None:
        logger.warning("There are no features, so each node gets a 1 and its log-degree.")
        degrees = torch.bincount(tensors["edge_index"][0], minlength=graph.nodes)
        tensors["x"] = torch.stack([torch.ones(graph.nodes), degrees.log1p()], dim=1)
    floats = {
        name: tensor.float() for name, tensor in tensors.items() if tensor.is_floating_point()
    }
    if not all(tensor.isfinite().all() for tensor in floats.values()):
        raise InputError("A feature or weight is too large for float32. Scale it down.")
    return Data(**(tensors | floats))


def on_device(data: Data, device: str | None, dtype: str) -> Data:
    """The graph on the device of this name, with its features in `dtype`."""
    chosen = choose_device(device, dtype=dtype)
    return data.clone().update({"x": data["x"].to(getattr(torch, dtype))}).to(chosen)


def probe_untrained(
    data: Data,
    norm: str,
    depth: int,
    recipe: Recipe,
    activation: Literal["relu", "none"],
    seed: int,
) -> Probe:
    """Probe the blocks of a new network, on the device and in the dtype of the features."""
    arm, source = Arm.named(norm), GraphSource(data, recipe)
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


def probe_user_model(
    data: Data,
    spec: str,
    layers: tuple[str, ...],
    operator: OperatorName,
    kind: Kind | None,
    seed: int,
    *,
    device: str | None,
    dtype: str | None,
) -> Probe:
    """Probe the user's model. One with `GraphNormV2` layers is given their basis."""
    with seeded(seed, torch.device("cpu")):
        model = _load_model(spec, data["x"].shape[1])
    if norms := graphnormv2_layers(model):
        data = AddSpectralBasis(norms[0].k, operator=operator, kind=kind or "anchored")(data)
    elif kind:
        raise InputError(f"--kind is for GraphNormV2 layers, and {spec} has none. Leave it out.")
    own_dtype = str(next(model.parameters(), data["x"]).dtype).removeprefix("torch.")
    like = on_device(data, device, dtype or own_dtype)["x"]
    model.to(like.device, like.dtype if dtype else None)
    data = data.apply(lambda tensor: tensor.to(like if tensor.is_floating_point() else like.device))
    # Running statistics that have never seen a batch would normalise nothing.
    is_new = any(getattr(module, "num_batches_tracked", None) == 0 for module in model.modules())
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
        needed = [parameter for parameter in parameters if parameter.default is parameter.empty]
        if not needed:
            model = model()
        elif len(needed) == 1:
            model = model(features)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"--model {spec} must be a torch module, or a function that returns one and "
            "takes nothing or the number of features."
        )
    return model
