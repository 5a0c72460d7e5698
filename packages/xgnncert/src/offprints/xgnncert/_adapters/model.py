"""Call any user's graph classifier in one way, and restore its state afterwards."""

import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn import MessagePassing

from offprints.shared.errors import InputError
from offprints.shared.torch_utils import frozen, full_precision

from .signature import Signature


class LogitsModel(Module):
    """Any graph classifier as `(x, edge_index, batch, **inputs) -> (graphs, classes)`.

    A single logit z becomes the two classes (0, z).

    Args:
        model: The classifier.
        names: The names of further inputs, for explainers that pass them by position.
    """

    def __init__(self, model: Module, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.names = model, tuple(names)
        self.training = model.training
        self.signature = Signature.of(model)

    @property
    def takes_batches(self) -> bool:
        """Whether the model can be told which node belongs to which graph."""
        return self.signature.takes_data or self.signature.batch_name is not None

    def forward(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None, *values: Any, **named: Any
    ) -> Tensor:
        """The logits of a batch, or of one graph."""
        batch = edge_index.new_zeros(len(x)) if batch is None else batch
        inputs = dict(zip(self.names, values, strict=False)) | named
        args, kwargs = self.signature.arguments(x, edge_index, batch, inputs)
        return _as_logits(self.model(*args, **kwargs), int(batch[-1]) + 1)


def _as_logits(output: Any, graphs: int) -> Tensor:
    if isinstance(output, Tensor):
        logits = output
        if logits.ndim < 2:
            logits = logits.reshape((1, -1) if graphs == 1 else (-1, 1))
        if logits.ndim == 2 and len(logits) == graphs:
            single = logits.size(1) == 1
            return torch.cat([torch.zeros_like(logits), logits], dim=1) if single else logits
    found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    raise InputError(
        f"For {graphs} graphs the model returned {found}, not logits of shape ({graphs}, classes). "
        "Pool the nodes by `batch`, or pass `batched=False` if it pools one graph only."
    )


def ends_in_sigmoid(forward_pass: Callable[[], Tensor]) -> bool:
    """Whether the second of the two logits that a pass gives came straight from a sigmoid."""
    with torch.no_grad(), _LastSigmoid() as mode:
        outputs = forward_pass()[:, 1]
    return mode.output is not None and torch.equal(mode.output.flatten().to(outputs), outputs)


class _LastSigmoid(TorchFunctionMode):
    output: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit"):
            self.output = result
        return result


@contextmanager
def frozen_eval(model: Module) -> Generator[None]:
    """Use a model in eval mode, frozen and without edge masks, and then put it back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    layers = [
        (module, dict(vars(module)), dict(module._parameters))
        for module, _ in modes
        if isinstance(module, MessagePassing)
    ]
    try:
        # Not `model.eval()`, which a `VotingClassifier` does not pass on to its model.
        for module, _ in modes:
            vars(module)["training"] = False
        with frozen(model), full_precision():  # Rounding would depend on the batch.
            for layer, *_ in layers:
                unmask(layer)
            yield
    except (AssertionError, IndexError) as error:
        if traceback.extract_tb(error.__traceback__)[-1].name != "explain_message":
            raise
        raise InputError(
            "A layer passes messages along other edges than the graph's, as after pooling, so no "
            "edge mask fits it. Set `explain = False` on such layers."
        ) from error
    finally:
        for layer, attributes, parameters in layers:
            for current, saved in ((vars(layer), attributes), (layer._parameters, parameters)):
                current.clear()
                current.update(saved)
        for module, training in modes:
            vars(module)["training"] = training


def mask_messages(model: Module, mask: Tensor, edge_index: Tensor) -> None:
    """Scale the message along each edge, in all layers. Use it in `frozen_eval`."""
    set_masks(model, mask, edge_index, apply_sigmoid=False)
    for layer in model.modules():
        # A subclass of one of PyG's layers inherits generated code that would ignore the mask.
        if isinstance(layer, MessagePassing) and layer.propagate.__module__.endswith("_propagate"):
            vars(layer)["propagate"] = MethodType(MessagePassing.propagate, layer)


def unmask(layer: MessagePassing) -> None:
    """Take an explainer's mask off a layer."""
    # PyG's GNNExplainer leaves its mask registered as a parameter. From then on `set_masks` would
    # wrap any mask in a new one, which cuts it off from its gradient.
    layer._parameters.pop("_edge_mask", None)
    vars(layer)["_edge_mask"] = None
    if layer.explain:
        layer.explain = None
