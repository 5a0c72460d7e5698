"""Train many copies of any module at once.

Each copy is a cell: one run, with its own γ and η. The cells' tensors are stacked on a first axis.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from offprints.shared.torch_utils import eval_mode, seeded

from .._math.losses import as_rows
from .functional_call import FunctionalCall
from .wrapper import select_logits


class ModelStack:
    """Copies of a module that run through `vmap` or, if `looped`, one after another.

    Attributes:
        weights: What is trained, by name, with shape `(cells, ...)`.
        buffers: Each cell's running statistics.
    """

    def __init__(
        self, module: nn.Module, cells: int, *, looped: bool = False, per_token: bool = False
    ) -> None:
        def repeated(tensor: Tensor) -> Tensor:
            return tensor.detach().repeat(cells, *[1] * tensor.ndim).contiguous()

        self._module, self._looped, stored = module, looped, module.state_dict()
        self._call, self._per_token = FunctionalCall(module), per_token
        self.weights = {k: repeated(w) for k, w in module.named_parameters() if w.requires_grad}
        self.buffers = {k: repeated(buffer) for k, buffer in module.named_buffers() if k in stored}

    def forward(self, inputs: Tensor, seed: int | None) -> Tensor:
        """Outputs of shape `(cells, outputs, batch)`, or with a column for each token.

        With a seed, this is a training pass in which all cells get the same dropout masks. With
        None, it is an evaluation pass.
        """
        mode = eval_mode(self._module) if seed is None else nullcontext()
        self._leaves = {
            name: weight.detach().requires_grad_() for name, weight in self.weights.items()
        }
        tensors = self._leaves | self.buffers

        def call_one(tensors: dict[str, Tensor]) -> Tensor:
            with seeded(seed or 0, inputs.device):
                output = self._call(tensors, (inputs.clone(),), {})
            return as_rows(select_logits(output), len(inputs), per_token=self._per_token).T

        # Fused attention has no rule for vmap, which would then loop over the cells.
        with mode, torch.set_grad_enabled(seed is not None), sdpa_kernel(SDPBackend.MATH):
            if self._looped:
                cells = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
                outputs = [call_one(dict(zip(tensors, cell, strict=True))) for cell in cells]
                self._outputs = torch.stack(outputs)
            else:
                self._outputs = vmap(call_one, randomness="same")(tensors)
        return self._outputs.detach()

    def gradients(self, output_grad: Tensor) -> dict[str, Tensor]:
        """Back-propagate from the outputs of the last training pass."""
        leaves = list(self._leaves.values())
        gradients = torch.autograd.grad(self._outputs, leaves, output_grad, materialize_grads=True)
        return dict(zip(self._leaves, gradients, strict=True))

    def sgd_step(self, output_grad: Tensor, rates: Mapping[str, float]) -> None:
        """Back-propagate `output_grad`, and subtract each weight's gradient times its rate."""
        for name, gradient in self.gradients(output_grad).items():
            self.weights[name].sub_(gradient, alpha=rates[name])

    def keep(self, cells: Tensor) -> None:
        """Keep the cells that this boolean mask selects, and drop the others."""
        for tensors in (self.weights, self.buffers):
            tensors.update({name: tensor[cells] for name, tensor in tensors.items()})

    def cell(self, index: int) -> dict[str, Tensor]:
        """One cell's part of a state dict."""
        return {k: tensor[index] for k, tensor in chain(self.weights.items(), self.buffers.items())}
