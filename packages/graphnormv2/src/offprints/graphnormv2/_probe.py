"""Measure oversmoothing layer by layer, in any model."""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public

from ._edges import read_graph
from ._measures import Ruler, Smoothness
from ._operator import OperatorName
from ._supply import layers_of, supply_basis
from ._transform import graph_of

logger = logging.getLogger(__name__)

_OPTIONAL_INPUTS = ("edge_weight", "batch", "basis")


@public
@dataclass(frozen=True)
class Probe:
    """What each layer put out, in the order in which the model called them.

    Attributes:
        layers: The modules' names. A module's second call is marked "#2".
        measures: One for each.
    """

    layers: tuple[str, ...]
    measures: tuple[Smoothness, ...]

    def draw(self, path: str | Path) -> None:
        """Save a figure of the four measures by layer. It needs the extra `plot`."""
        require_extra("matplotlib", package="graphnormv2", extra="plot")
        from ._plot import draw_curves

        draw_curves({"": self.measures}, Path(path))

    def __repr__(self) -> str:
        width = max(map(len, ("layer", *self.layers)))
        lines = [f"{'layer':{width}}{'mu':>10}{'share':>10}{'rank':>7}{'energy':>10}"]
        for name, own in zip(self.layers, self.measures, strict=True):
            lines.append(
                f"{name:{width}}{own.mu:10.2e}{own.share:10.2e}{own.rank:7.3g}{own.energy:10.2e}"
            )
        return "\n".join(lines)


def smoothness(
    x: Tensor,
    data: Data,
    *,
    operator: OperatorName = "gcn",
    weight: str | None = "edge_weight",
    symmetrize: bool = False,
) -> Smoothness:
    """Measure features of shape `(nodes, width)` on a graph or a batch. See `probe`."""
    return _measure(_ruler(data, operator, weight, symmetrize), x, data, "x")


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
    graph_of(data, weight)
    run = call or _call(model, data.clone())  # A model may change its inputs in place.
    if weight == "edge_weight" and not call and not _gets_weights(model, run):
        weight = None
    ruler, found, calls = _ruler(data, operator, weight, symmetrize), {}, Counter[str]()

    def record(name: str, _module: nn.Module, _inputs: tuple, output: Any) -> None:
        calls[name] += 1
        name += f"#{calls[name]}" * (calls[name] > 1)
        found[name] = _measure(ruler, output[0] if type(output) is tuple else output, data, name)

    with ExitStack() as stack:
        stack.enter_context(_evaluating(model, batch_statistics=batch_statistics))
        for name, module in _chosen(model, layers).items():
            stack.enter_context(module.register_forward_hook(partial(record, name)))
        if "basis" in data and layers_of(model):
            stack.enter_context(supply_basis(model, data.basis, data.batch))
        run()
    if not found:
        raise InputError("The model called none of the chosen layers. Name others in `layers`.")
    if broken := [name for name, own in found.items() if math.isnan(own.mu)]:
        logger.warning("The output of %s holds NaN or infinity, so it has no measures.", broken[0])
    return Probe(tuple(found), tuple(found.values()))


def _gets_weights(model: nn.Module, run: Any) -> bool:
    is_given = bool(run.args) or "edge_weight" in run.keywords
    return is_given and getattr(model, "supports_edge_weight", True)


def _ruler(data: Data, operator: OperatorName, weight: str | None, symmetrize: bool) -> Ruler:
    edge_index, nodes, weights = graph_of(data, weight)
    if not nodes:
        raise InputError("The graph has no nodes, so there is nothing to measure.")
    matrix, owner = read_graph(
        edge_index, nodes, weights, data.batch, operator, symmetrize=symmetrize
    )
    return Ruler(matrix, owner)


def _measure(ruler: Ruler, x: Any, data: Data, name: str) -> Smoothness:
    is_tensor = isinstance(x, Tensor) and x.is_floating_point()
    if not is_tensor or x.shape[:1] != (data.num_nodes,) or not x.numel():
        found = f"floats of shape {tuple(x.shape)}" if is_tensor else "no tensor of floats"
        raise InputError(
            f"{name} gives {found}, but a row for each of the {data.num_nodes} nodes is needed. "
            "Measure only layers that come before any pooling."
        )
    rows = x.detach().cpu().double().reshape(len(x), -1).numpy()
    return ruler.measure(rows, torch.finfo(x.dtype).eps)


def _chosen(model: nn.Module, layers: Sequence[Any]) -> dict[str, nn.Module]:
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


def _call(model: nn.Module, data: Data) -> Callable[[], object]:
    parameters = inspect.signature(model.forward).parameters
    required = [
        name
        for name, own in parameters.items()
        if own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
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
    """Afterwards all attributes are put back: the modes, and any graph that a layer has cached."""
    if any(nn.parameter.is_lazy(each) for each in model.parameters()):
        raise InputError("The model has lazy weights. Call it once, so that it makes them.")
    before = [(module, dict(vars(module))) for module in model.modules()]
    gpus = {each.device.index for each in model.parameters() if each.is_cuda}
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
