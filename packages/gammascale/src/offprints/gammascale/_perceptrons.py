"""A stack of MLPs, with the backward pass written out, so that SGD stores no gradient."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ._stack import Stack

_aten = torch.ops.aten


@dataclass(frozen=True)
class _Activation:
    """`backward` takes the slope at the output, the input and the output."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


_ACTIVATIONS = {
    nn.ReLU: _Activation(torch.relu_, lambda s, _, y: _aten.threshold_backward.default(s, y, 0)),
    nn.Tanh: _Activation(torch.tanh_, lambda s, _, y: _aten.tanh_backward.default(s, y)),
    nn.GELU: _Activation(nn.functional.gelu, lambda s, x, _: _aten.gelu_backward.default(s, x)),
    nn.SiLU: _Activation(nn.functional.silu, lambda s, x, _: _aten.silu_backward.default(s, x)),
}


@dataclass
class Dense:
    """A linear layer, by the names of its parameters, and the activation after it."""

    weight: str
    bias: str | None
    activation: _Activation | None = None


def as_perceptron(module: nn.Module, inputs: Tensor) -> list[Dense] | None:
    """The layers of an `nn.Sequential` that is a plain MLP on these inputs, and otherwise None."""
    names = {weight: name for name, weight in module.named_parameters() if weight.requires_grad}
    layers, is_flat = [], inputs.ndim == 2
    for _, part in module.named_modules(remove_duplicate=False):
        kind = type(part)
        hooks = (own for name, own in vars(part).items() if name.endswith("ward_hooks"))
        if any(hooks) or part._forward_pre_hooks or "forward" in vars(part):
            return None
        if kind is nn.Flatten and (part.start_dim, part.end_dim) == (1, -1):
            is_flat = True
        elif kind is nn.Linear and is_flat and all(own in names for own in part.parameters()):
            layers.append(Dense(names.pop(part.weight), names.pop(part.bias, None)))
        elif kind in _ACTIVATIONS and layers and not layers[-1].activation:
            if getattr(part, "approximate", "none") != "none":
                return None
            layers[-1].activation = _ACTIVATIONS[kind]
        elif kind not in (nn.Sequential, nn.Identity):
            return None
    return layers if layers and not names else None


class Perceptrons(Stack):
    """Activations have shape `(cells, features, batch)`.

    All cells see one batch, so their first layers together are a single matrix product.
    """

    def __init__(self, module: nn.Module, cells: int, layers: list[Dense]) -> None:
        super().__init__(module, cells)
        self._layers = layers

    def forward(self, inputs: Tensor, seed: int | None) -> Tensor:
        below, self._tape = inputs.reshape(len(inputs), -1).T, []
        for layer in self._layers:
            weight = self.weights[layer.weight]
            if below.ndim == 2:
                summed = torch.mm(weight.flatten(0, 1), below).view(*weight.shape[:2], -1)
            else:
                summed = torch.bmm(weight, below)
            if layer.bias:
                summed += self.weights[layer.bias].unsqueeze(-1)
            above = layer.activation.forward(summed) if layer.activation else summed
            self._tape.append((layer, below, summed, above))
            below = above
        return below

    def gradients(self, slope: Tensor) -> dict[str, Tensor]:
        found = {}
        for layer, here, below in self._backward(slope):
            found[layer.weight] = here @ below.mT
            if layer.bias:
                found[layer.bias] = here.sum(-1)
        return found

    def descend(self, slope: Tensor, rates: Mapping[str, float]) -> None:
        for layer, here, below in self._backward(slope):
            weight, alpha = self.weights[layer.weight], -rates[layer.weight]
            if below.ndim == 2:
                weight.flatten(0, 1).addmm_(here.flatten(0, 1), below.T, alpha=alpha)
            else:
                weight.baddbmm_(here, below.mT, alpha=alpha)
            if layer.bias:
                self.weights[layer.bias].sub_(here.sum(-1), alpha=rates[layer.bias])

    def _backward(self, slope: Tensor) -> Iterator[tuple[Dense, Tensor, Tensor]]:
        """Each layer, the slope at its sum, and its input. Its weight may change once yielded."""
        for layer, below, summed, above in reversed(self._tape):
            here = layer.activation.backward(slope, summed, above) if layer.activation else slope
            if below.ndim == 3:
                slope = torch.bmm(self.weights[layer.weight].mT, here)
            yield layer, here, below
