"""Many copies of any module, trained side by side: their tensors share a leading axis of cells."""

from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from offprints.shared.torch_utils import eval_mode, seeded

from ._losses import as_rows
from ._substitute import Substitute
from ._wrapper import select_logits


class Stack:
    """Copies of a module that run through `vmap` or, if `looped`, one after another.

    Attributes:
        weights: What is trained, by name, with shape `(cells, ...)`.
        buffers: Each cell's running statistics.
    """

    def __init__(self, module: nn.Module, cells: int, *, looped: bool = False) -> None:
        def repeated(tensor: Tensor) -> Tensor:
            return tensor.detach().repeat(cells, *[1] * tensor.ndim).contiguous()

        self._module, self._looped, stored = module, looped, module.state_dict()
        self._call = Substitute(module)
        self.weights = {k: repeated(w) for k, w in module.named_parameters() if w.requires_grad}
        self.buffers = {k: repeated(own) for k, own in module.named_buffers() if k in stored}

    def forward(self, inputs: Tensor, seed: int | None) -> Tensor:
        """Outputs of shape `(cells, outputs, batch)`.

        With a seed this is a training pass, whose dropout masks all cells share.
        """
        mode = eval_mode(self._module) if seed is None else nullcontext()
        self._leaves = {name: own.detach().requires_grad_() for name, own in self.weights.items()}
        tensors = self._leaves | self.buffers

        def one(tensors: dict[str, Tensor]) -> Tensor:
            with seeded(seed or 0, inputs.device):
                output = self._call(tensors, (inputs.clone(),), {})
            return as_rows(select_logits(output), len(inputs)).T

        # Fused attention has no rule for vmap, which would then loop over the cells.
        with mode, torch.set_grad_enabled(seed is not None), sdpa_kernel(SDPBackend.MATH):
            if self._looped:
                cells = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
                outputs = [one(dict(zip(tensors, cell, strict=True))) for cell in cells]
                self._outputs = torch.stack(outputs)
            else:
                self._outputs = vmap(one, randomness="same")(tensors)
        return self._outputs.detach()

    def gradients(self, slope: Tensor) -> dict[str, Tensor]:
        """Back-propagate from the outputs of the last training pass."""
        leaves = list(self._leaves.values())
        found = torch.autograd.grad(self._outputs, leaves, slope, materialize_grads=True)
        return dict(zip(self._leaves, found, strict=True))

    def descend(self, slope: Tensor, rates: Mapping[str, float]) -> None:
        """Subtract each weight's gradient, times its rate."""
        for name, gradient in self.gradients(slope).items():
            self.weights[name].sub_(gradient, alpha=rates[name])

    def keep(self, cells: Tensor) -> None:
        """Drop all other cells."""
        for tensors in (self.weights, self.buffers):
            tensors.update({name: tensor[cells] for name, tensor in tensors.items()})

    def cell(self, index: int) -> dict[str, Tensor]:
        """One cell's part of a state dict."""
        return {k: own[index] for k, own in chain(self.weights.items(), self.buffers.items())}
