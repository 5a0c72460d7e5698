"""The simplest base explainer: the gradient of a class's margin in the edges."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.explain import ExplainerAlgorithm, Explanation
from torch_geometric.explain.config import MaskType, ModelMode, ModelReturnType

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .model import frozen_eval, mask_messages


@public
class EdgeGradient(ExplainerAlgorithm):
    r"""Scores an edge by how much a stronger message along it would raise the odds of the target.

    $$ s_e = \frac{\partial}{\partial m_e} \Big( z_y - \log \sum_{c \ne y} e^{z_c} \Big) $$

    The mask $m$ scales the messages in all layers, and is 1. It takes one backward pass, and works
    in PyG's `Explainer` by itself too.
    """

    def forward(
        self,
        model: Module,
        x: Any,
        edge_index: Any,
        *,
        target: Tensor,
        index: int | Tensor | None = None,
        **kwargs: Any,
    ) -> Explanation:
        """The gradient as `edge_mask`. It may be negative."""
        with frozen_eval(model), torch.enable_grad():
            mask = torch.ones(edge_index.size(1), dtype=mask_dtype(model), device=x.device)
            mask_messages(model, mask.requires_grad_(), edge_index)
            logits, target = self._logits(model(x, edge_index, **kwargs)), target.view(-1).long()
            if index is not None:
                logits, target = logits[index], target[index]
            return Explanation(edge_mask=mask_gradient(margin(logits, target).sum(), mask))

    def supports(self) -> bool:
        """It explains a classifier's edges only."""
        return (
            self.model_config.mode != ModelMode.regression
            and self.explainer_config.edge_mask_type == MaskType.object
            and self.explainer_config.node_mask_type is None
        )

    def _logits(self, output: Tensor) -> Tensor:
        probabilities = self.model_config.return_type == ModelReturnType.probs
        if self.model_config.mode == ModelMode.multiclass_classification:
            return torch.atleast_2d(output.log() if probabilities else output)
        logit = (output.logit() if probabilities else output).view(-1, 1)
        return torch.cat([torch.zeros_like(logit), logit], dim=1)


def margin(logits: Tensor, target: Tensor) -> Tensor:
    """The log-odds of each row's target. Unlike a probability's, its gradient never vanishes."""
    column = target.view(-1, 1)
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).logsumexp(dim=1)


def mask_gradient(value: Tensor, mask: Tensor) -> Tensor:
    """The gradient of a scalar in an edge mask."""
    if value.requires_grad:
        (gradient,) = torch.autograd.grad(value, mask, allow_unused=True)
        if gradient is not None:
            return gradient
    raise InputError(
        "The model's output does not depend on an edge mask, which acts in PyG's MessagePassing "
        "layers only. Build the model from those, or use a base explainer that needs no mask."
    )


def mask_dtype(model: Module) -> torch.dtype:
    """The type that the model computes in."""
    floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    return next(floats, torch.get_default_dtype())
