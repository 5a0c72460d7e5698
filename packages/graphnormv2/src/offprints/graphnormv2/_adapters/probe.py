"""Measure oversmoothing layer by layer, in any model."""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from offprints.shared.errors import InputError

from .._math.measures import Smoothness, SmoothnessMeter
from .._math.operator import OperatorName
from .._method.result import Probe
from .._method.validate import operator_from_tensors
from .supply import check_edges_given, graphnormv2_layers, supply_basis
from .transform import unpack_graph

logger = logging.getLogger(__name__)

_OPTIONAL_INPUTS = ("edge_weight", "batch", "basis")


def smoothness(
    x: Tensor,
    data: Data,
    *,
    operator: OperatorName = "gcn",
    weight: str | None = "edge_weight",
    symmetrize: bool = False,
) -> Smoothness:
    """Measure features of shape `(nodes, width)` on a graph or a batch. See `probe`."""
    return _measure(_make_meter(data, operator, weight, symmetrize), x, data, "x")


def probe(
    model: nn.Module,
    data: Data,
    *,
    layers: Sequence[str | nn.Module | type[nn.Module]] = (MessagePassing,),
    operator: OperatorName = "gcn",
    weight: str | None = "edge_weight",
    call: Callable[[], object] | None = None,
    batch_statistics: bool = False,
    symmetrize: bool = False,
) -> Probe:
    """Run a model once, in evaluation mode, and measure what its layers put out.

    The model is left as it was, and so is torch's random state.

    Args:
        model: Any module.
        data: A graph or a batch. Its attributes go to the arguments of `forward` that have their
            names; a `forward` with one argument gets `data` itself.
        layers: Names from `model.named_modules()`, modules, or their classes.
        operator: Whose dominant eigenvector the features would collapse to: "gcn", "adjacency"
            for sums, or "mean" for means and attention.
        weight: The attribute with that operator's edge weights, or None. The default is left out
            for a model whose `forward` cannot be given it.
        call: Runs the model, if it takes its inputs in another way.
        batch_statistics: Let batch norms use this input's statistics, as in training. An untrained
            model needs this, since its running statistics normalise nothing.
        symmetrize: Measure a directed graph as an undirected one, instead of refusing it.
    """
    unpack_graph(data, weight)
    run = call or _bind_inputs(model, data.clone())  # A model may change its inputs in place.
    if weight == "edge_weight" and not call and not _gets_weights(model, run):
        weight = None
    meter, found, calls = _make_meter(data, operator, weight, symmetrize), {}, Counter[str]()

    def record(name: str, _module: nn.Module, _inputs: tuple, output: Any) -> None:
        calls[name] += 1
        if calls[name] > 1:
            name += f"#{calls[name]}"
        found[name] = _measure(meter, output[0] if type(output) is tuple else output, data, name)

    with ExitStack() as stack:
        stack.enter_context(_evaluating(model, batch_statistics=batch_statistics))
        for name, module in _select_layers(model, layers).items():
            stack.enter_context(module.register_forward_hook(partial(record, name)))
        if "basis" in data and graphnormv2_layers(model):
            check_edges_given(model, data.basis, data.batch, data.to_dict())
            stack.enter_context(supply_basis(model, data.basis, data.batch))
        run()
    if not found:
        raise InputError("The model called none of the chosen layers. Name others in `layers`.")
    if broken := [name for name, measure in found.items() if math.isnan(measure.mu)]:
        logger.warning("The output of %s holds NaN or infinity, so it has no measures.", broken[0])
    return Probe(tuple(found), tuple(found.values()))


def _gets_weights(model: nn.Module, run: Any) -> bool:
    """Whether the call that `_bind_inputs` made passes edge weights that the model uses."""
    is_given = bool(run.args) or "edge_weight" in run.keywords
    return is_given and getattr(model, "supports_edge_weight", True)


def _make_meter(
    data: Data, operator: OperatorName, weight: str | None, symmetrize: bool
) -> SmoothnessMeter:
    edge_index, nodes, weights = unpack_graph(data, weight)
    if not nodes:
        raise InputError("The graph has no nodes, so there is nothing to measure.")
    matrix, graph_ids = operator_from_tensors(
        edge_index, nodes, weights, data.batch, operator, symmetrize=symmetrize
    )
    return SmoothnessMeter(matrix, graph_ids)


def _measure(meter: SmoothnessMeter, x: Any, data: Data, name: str) -> Smoothness:
    is_tensor = isinstance(x, Tensor) and x.is_floating_point()
    if not is_tensor or x.shape[:1] != (data.num_nodes,) or not x.numel():
        found = f"floats of shape {tuple(x.shape)}" if is_tensor else "no tensor of floats"
        raise InputError(
            f"{name} gives {found}, but a row for each of the {data.num_nodes} nodes is needed. "
            "Measure only layers that come before any pooling."
        )
    rows = x.detach().cpu().double().reshape(len(x), -1).numpy()
    return meter.measure(rows, torch.finfo(x.dtype).eps)


def _select_layers(model: nn.Module, layers: Sequence[Any]) -> dict[str, nn.Module]:
    modules, chosen = dict(model.named_modules()), {}
    for wanted in layers if isinstance(layers, list | tuple | set | nn.ModuleList) else [layers]:
        matches = {
            name or "model": module
            for name, module in modules.items()
            if (
                isinstance(module, wanted) if isinstance(wanted, type) else wanted in (name, module)
            )
        }
        if not matches:
            raise InputError(
                f"The model has no layer {getattr(wanted, '__name__', wanted)!r:.60}. Choose "
                f"layers among {', '.join(filter(None, modules)) or 'its submodules':.200}."
            )
        chosen |= matches
    return chosen


def _bind_inputs(model: nn.Module, data: Data) -> Callable[[], object]:
    """The call of a model on a graph, whose attributes are matched to its parameters by name."""
    parameters = inspect.signature(model.forward).parameters
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(required) == 1 and (required[0] not in data or required == ["batch"]):
        return partial(model, data)
    inputs = {name: data[name] for name in parameters if name in data}
    if "batch" in required and "batch" not in inputs:
        inputs["batch"] = data["edge_index"].new_zeros(data.num_nodes, dtype=torch.long)
    inputs |= {name: None for name in _OPTIONAL_INPUTS if name in required and name not in inputs}
    if (missing := [name for name in required if name not in inputs]) or not inputs:
        raise InputError(
            f"The model takes {(missing or ['unnamed inputs'])[0]}, and the graph has only "
            f"{', '.join(sorted(data.keys()))}. From Python, pass `call=lambda: model(...)`."
        )
    return partial(model, **inputs)


@contextmanager
def _evaluating(model: nn.Module, *, batch_statistics: bool) -> Generator[None]:
    """Run in evaluation mode, and then restore all attributes, such as a layer's cached graph."""
    if any(nn.parameter.is_lazy(weight) for weight in model.parameters()):
        raise InputError("The model has lazy weights. Call it once, so that it makes them.")
    before = [(module, dict(vars(module))) for module in model.modules()]
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        for module, _ in before:
            if batch_statistics and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.training, module.track_running_stats = True, False
            else:
                module.training = False
        with torch.no_grad(), torch.random.fork_rng(list(gpus), device_type="cuda"):
            yield
    finally:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)
