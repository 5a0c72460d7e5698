r"""Ghost products: each example's gradient times a direction, layer by layer, without forming it.

If a module gives $y = f(x; \theta)$, and $g$ is the gradient that arrives at $y$, then
$\langle v, \nabla_\theta \rangle = \langle g, \partial_\theta f \, v \rangle$. For a linear layer,
$\partial_\theta f \, v$ is the layer itself with $v$ as its weights. Both $g$ and that have an axis
of examples, so one backward pass serves a whole batch, and computes no weight's gradient.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from transformers.pytorch_utils import Conv1D

from .bound_loss import BoundLoss
from .encoding import Example
from .forward_mode import detach_padding_row, duals, tangent_of
from .layers import Layout
from .padding import skipping_padding
from .teacher_forcing import Weights, run_batch, trainable


def ghost_table(
    model: Any,
    loss: BoundLoss,
    batch: Sequence[Example],
    directions: Sequence[Weights],
    layout: Layout,
) -> Tensor:
    """Each example's gradient times each direction, by layer: `(batch, layers, directions)`.

    Raises:
        NotImplementedError: A weight is used in a way that these products do not cover.
    """
    weights = trainable(model)
    hooks = _GhostHooks(model, batch, directions, layout)
    with ExitStack() as stack:
        stack.callback(_set_trainable, list(weights.values()), True)
        for name, module in model.named_modules():
            if _is_supported(module) and hooks.names_in(module):
                stack.enter_context(module.register_forward_pre_hook(hooks.freeze))
                on_output = partial(hooks.on_output, name)
                stack.enter_context(module.register_forward_hook(on_output, with_kwargs=True))
        linear = [
            module for module in model.modules() if _is_linear(module) and module not in hooks.head
        ]
        stack.enter_context(skipping_padding(linear, hooks.lengths))
        batch_output = run_batch(model, batch, layers=loss.layers)
    if (total := loss.terms(batch_output).sum()).requires_grad:
        # A hooked module runs with its weights frozen. So a weight that still has a gradient was
        # used somewhere else, and its share would be missing from the table.
        _, *missed = torch.autograd.grad(total, [hooks.root, *weights.values()], allow_unused=True)
        for name, part in zip(weights, missed, strict=True):
            if part is not None:
                raise NotImplementedError(f"{name} is not only used by a known kind of layer")
    return hooks.table()


class _GhostHooks:
    """Module hooks that compute the ghost products during the backward pass."""

    def __init__(
        self, model: Any, batch: Sequence[Example], directions: Sequence[Weights], layout: Layout
    ) -> None:
        self._directions, self._layout = directions, layout
        self._names = {weight: name for name, weight in trainable(model).items()}
        head = model.get_output_embeddings()
        self.head = set() if head is None else set(head.modules())
        self._answers = [len(example.answer) for example in batch]
        self.lengths = [len(example) - 1 for example in batch]
        self._rows, self._length = len(batch), max(self.lengths)
        self._found: list[tuple[int, int, Tensor]] = []
        # Added to outputs that have no gradient, so that the backward pass reaches their hooks.
        self.root = torch.zeros((), requires_grad=True)

    def names_in(self, module: nn.Module) -> dict[str, str]:
        """A module's trainable weights: the name within it, and the name within the model."""
        weights = module.named_parameters(recurse=False)
        return {local: self._names[weight] for local, weight in weights if weight in self._names}

    def freeze(self, module: nn.Module, _: Any) -> None:
        _set_trainable([getattr(module, local) for local in self.names_in(module)], False)

    def on_output(
        self, name: str, module: nn.Module, arguments: Any, options: Any, output: Any
    ) -> Tensor:
        _set_trainable([getattr(module, local) for local in self.names_in(module)], True)
        if not isinstance(output, Tensor) or not arguments:
            raise NotImplementedError(f"{name} does not map one tensor to another")
        if isinstance(module, nn.Embedding) and output.shape[:-1] == (1, self._length):
            output = output.expand(self._rows, -1, -1)  # Positions, which the examples share.
        sizes = self._sizes(name, module, output)
        if not output.requires_grad:
            output = output + self.root
        elif output._is_view():  # A hook on a view is lost if the model then adds to it in place.
            output = output.clone()
        output.register_hook(partial(self._on_gradient, module, sizes, [(arguments, options)]))
        return output

    def table(self) -> Tensor:
        shape = self._rows, len(self._layout.names), len(self._directions)
        table = torch.zeros(shape, dtype=torch.float64)
        for layer, direction, values in self._found:
            table[:, layer, direction] += values.cpu()
        return table

    def _sizes(self, name: str, module: nn.Module, output: Tensor) -> list[int]:
        """How many of an output's vectors, in their order, belong to each example."""
        if module in self.head:
            if output.shape[:-1] == (1, sum(self._answers)):
                return self._answers
        elif output.ndim == 2 and "expert" not in name:  # An expert's are in the router's order.
            for sizes in (self.lengths, [self._length] * self._rows):
                if len(output) == sum(sizes):
                    return sizes
        elif output.ndim > 2 and len(output) == self._rows and self._length in output.shape[1:3]:
            return [math.prod(output.shape[1:-1])] * self._rows
        raise NotImplementedError(f"the output of {name} has no axis of examples")

    def _on_gradient(
        self, module: nn.Module, sizes: list[int], saved_call: list[Any], grad_output: Tensor
    ) -> None:
        call = saved_call.pop()  # Popped, so that the memory of its inputs is freed.
        names = self.names_in(module)
        for index, direction in enumerate(self._directions):
            for layer in {self._layout.index[name] for name in names.values()}:
                in_layer = {
                    local: direction[name]
                    for local, name in names.items()
                    if name in direction and self._layout.index[name] == layer
                }
                if in_layer:
                    parts = _product(module, call, in_layer, grad_output).flatten().split(sizes)
                    self._found.append((layer, index, torch.stack([part.sum() for part in parts])))


def _product(module: nn.Module, call: Any, direction: Weights, grad_output: Tensor) -> Tensor:
    """At each position, `grad_output` times the output's derivative along `direction`."""
    if not _is_linear(module):
        with forward_ad.dual_level():
            weights = duals(dict(module.named_parameters()), direction)
            output = torch.func.functional_call(module, weights, *call)
            return _inner(tangent_of(detach_padding_row(module, call[0], output)), grad_output)
    # In a model that is spread over cards, a hook sees the inputs before they are moved.
    inputs, values = call[0][0].to(grad_output.device), grad_output.new_zeros(())
    if (matrix := direction.get("weight")) is not None:
        matrix = (matrix.T if isinstance(module, Conv1D) else matrix).to(grad_output)
        if grad_output.shape[-1] > inputs.shape[-1]:  # The same number, through the narrower side.
            values = _inner(grad_output @ matrix, inputs)
        else:
            values = _inner(inputs.to(matrix) @ matrix.T, grad_output)
    if (bias := direction.get("bias")) is not None:
        values = values + grad_output @ bias.to(grad_output)
    return values


def _inner(first: Tensor, second: Tensor) -> Tensor:
    wide = torch.promote_types(second.dtype, torch.float32)
    return (first.to(wide) * second).sum(dim=-1)


def _is_linear(module: nn.Module) -> bool:
    is_plain = type(module).forward in (nn.Linear.forward, Conv1D.forward)
    return is_plain and isinstance(module.weight, nn.Parameter)


def _is_supported(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    is_norm = type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
    return is_leaf and (is_norm or isinstance(module, nn.Linear | Conv1D | nn.Embedding))


def _set_trainable(weights: Sequence[Tensor], is_trainable: bool) -> None:
    for weight in weights:
        weight.requires_grad_(is_trainable)
