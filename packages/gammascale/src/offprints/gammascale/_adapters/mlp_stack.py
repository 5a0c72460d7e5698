"""A fast stack for plain MLPs: the backward pass is written out, so SGD stores no gradients."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .stack import ModelStack

_aten = torch.ops.aten


@dataclass(frozen=True)
class _Activation:
    """An activation function. `backward` takes the output's gradient, the input and the output."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


_ACTIVATIONS = {
    nn.ReLU: _Activation(torch.relu_, lambda g, _, y: _aten.threshold_backward.default(g, y, 0)),
    nn.Tanh: _Activation(torch.tanh_, lambda g, _, y: _aten.tanh_backward.default(g, y)),
    nn.GELU: _Activation(nn.functional.gelu, lambda g, x, _: _aten.gelu_backward.default(g, x)),
    nn.SiLU: _Activation(nn.functional.silu, lambda g, x, _: _aten.silu_backward.default(g, x)),
}


@dataclass
class Dense:
    """A linear layer, by the names of its parameters, and the activation after it."""

    weight: str
    bias: str | None
    activation: _Activation | None = None


def as_mlp_layers(module: nn.Module, inputs: Tensor) -> list[Dense] | None:
    """The layers of an `nn.Sequential` that is a plain MLP on these inputs, and otherwise None."""
    names = {weight: name for name, weight in module.named_parameters() if weight.requires_grad}
    layers, is_flat = [], inputs.ndim == 2
    for _, part in module.named_modules(remove_duplicate=False):
        kind = type(part)
        hooks = (table for name, table in vars(part).items() if name.endswith("ward_hooks"))
        if any(hooks) or part._forward_pre_hooks or "forward" in vars(part):
            return None
        if kind is nn.Flatten and (part.start_dim, part.end_dim) == (1, -1):
            is_flat = True
        elif kind is nn.Linear and is_flat and all(weight in names for weight in part.parameters()):
            layers.append(Dense(names.pop(part.weight), names.pop(part.bias, None)))
        elif kind in _ACTIVATIONS and layers and not layers[-1].activation:
            if getattr(part, "approximate", "none") != "none":
                return None
            layers[-1].activation = _ACTIVATIONS[kind]
        elif kind not in (nn.Sequential, nn.Identity):
            return None
    return layers if layers and not names else None


class MLPStack(ModelStack):
    """Copies of an MLP, as batched matrices. Activations have shape `(cells, features, batch)`.

    All cells see one batch, so their first layers together are a single matrix product.
    """

    def __init__(self, module: nn.Module, cells: int, layers: list[Dense]) -> None:
        super().__init__(module, cells)
        self._layers = layers

    def forward(self, inputs: Tensor, seed: int | None) -> Tensor:
        layer_input, self._saved = inputs.reshape(len(inputs), -1).T, []
        for layer in self._layers:
            weight = self.weights[layer.weight]
            if layer_input.ndim == 2:
                preactivation = torch.mm(weight.flatten(0, 1), layer_input)
                preactivation = preactivation.view(*weight.shape[:2], -1)
            else:
                preactivation = torch.bmm(weight, layer_input)
            if layer.bias:
                preactivation += self.weights[layer.bias].unsqueeze(-1)
            layer_output = preactivation
            if layer.activation:
                layer_output = layer.activation.forward(preactivation)
            self._saved.append((layer, layer_input, preactivation, layer_output))
            layer_input = layer_output
        return layer_input

    def gradients(self, output_grad: Tensor) -> dict[str, Tensor]:
        gradients = {}
        for layer, delta, layer_input in self._backward(output_grad):
            gradients[layer.weight] = delta @ layer_input.mT
            if layer.bias:
                gradients[layer.bias] = delta.sum(-1)
        return gradients

    def sgd_step(self, output_grad: Tensor, rates: Mapping[str, float]) -> None:
        for layer, delta, layer_input in self._backward(output_grad):
            weight, alpha = self.weights[layer.weight], -rates[layer.weight]
            if layer_input.ndim == 2:
                weight.flatten(0, 1).addmm_(delta.flatten(0, 1), layer_input.T, alpha=alpha)
            else:
                weight.baddbmm_(delta, layer_input.mT, alpha=alpha)
            if layer.bias:
                self.weights[layer.bias].sub_(delta.sum(-1), alpha=rates[layer.bias])

    def _backward(self, output_grad: Tensor) -> Iterator[tuple[Dense, Tensor, Tensor]]:
        """From the last layer down: the layer, the gradient at its pre-activation, and its input.

        The caller may update a layer's weight as soon as it is yielded.
        """
        for layer, layer_input, preactivation, layer_output in reversed(self._saved):
            delta = output_grad
            if layer.activation:
                delta = layer.activation.backward(output_grad, preactivation, layer_output)
            if layer_input.ndim == 3:
                output_grad = torch.bmm(self.weights[layer.weight].mT, delta)
            yield layer, delta, layer_input
