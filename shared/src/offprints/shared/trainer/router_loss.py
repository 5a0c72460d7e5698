"""The load-balancing loss of a mixture of experts, whatever the layout of the batch."""

from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class RouterLoss(ExitStack):
    """Records the router logits of the forward pass that runs inside it.

    They are asked of the backbone, since the model's own loss cannot read a packed row's mask, and
    would count a shared prompt once where TRL counts it twice.
    """

    def __init__(self, model: PreTrainedModel, *, enabled: bool) -> None:
        super().__init__()
        self._model, self._enabled = model, enabled
        self._layers: tuple[Tensor, ...] = ()

    def __enter__(self) -> Self:
        if self._enabled:
            backbone = self._model.base_model
            self.enter_context(backbone.register_forward_pre_hook(self._ask, with_kwargs=True))
            self.enter_context(backbone.register_forward_hook(self._record))
        return self

    def loss(self, slots: Tensor) -> Tensor:
        """The loss over the tokens at `slots`; a slot that is listed twice counts twice."""
        # Imported late: it loads a whole model family, which a dense model never needs.
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        if not self._layers:
            return torch.zeros((), device=slots.device)
        experts = self._layers[0].shape[-1]
        layers: Any = tuple(
            layer.reshape(-1, experts)[slots.to(layer.device)] for layer in self._layers
        )
        top_k = self._model.config.get_text_config().num_experts_per_tok
        return torch.as_tensor(load_balancing_loss_func(layers, experts, top_k)).to(slots.device)

    @staticmethod
    def _ask(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, {**kwargs, "output_router_logits": True}

    def _record(self, _: nn.Module, __: tuple, output: Any) -> None:
        self._layers = tuple(output.router_logits or ())
        output.router_logits = None  # Or the model would compute its own loss from them.
