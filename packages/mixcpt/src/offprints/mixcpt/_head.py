"""Run a model up to its head, and say how its logits would follow from there."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm.model_info import unwrap_model
from offprints.shared.lm.scoring import LogitSoftcap
from offprints.shared.trainer.capabilities import probe_capabilities
from offprints.shared.trainer.weights import keep_trainable

from ._chunks import Logits


@dataclass(frozen=True)
class Head:
    """The last step of one model.

    Attributes:
        options: Keyword arguments for each of the model's forward passes.
        linear: Its head. None if that cannot be applied apart, so that the model makes the logits.
        squash: What follows the head.
    """

    options: Mapping[str, Any]
    linear: nn.Linear | None
    squash: LogitSoftcap

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> Self:
        """Find the head by a trial against the model's own logits."""
        bare = unwrap_model(model)
        keep_trainable(bare)
        linear = _plain_linear(bare.get_output_embeddings())
        try:
            found = probe_capabilities(
                model, bare, device, select=linear is not None, pack=False, matrix=linear
            )
        except InputError as error:
            raise InputError(
                "The model's `forward` is patched so that a copy still runs the original. Load the "
                "starting model a second time, and pass it as `teacher_model`."
            ) from error
        options = {"use_cache": False, **found.options}
        return cls(options, linear if found.softcap else None, found.softcap or LogitSoftcap())

    def states(self, model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
        """What enters the head, or else the logits: shape `(rows * length, width)`."""
        if self.linear is None:
            return model(**{**inputs, **self.options}).logits.flatten(0, 1)
        caught = []

        def catch(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:1, :1]

        with self.linear.register_forward_pre_hook(catch):
            logits = model(**{**inputs, **self.options}).logits
        states = caught[0].flatten(0, 1)
        if hasattr(model, "unshard"):
            # FSDP gathers its weights for the backward pass only when that reaches the output.
            states = states + logits[..., :0].sum().to(states.dtype)
        kind = states.device.type
        return states.to(torch.get_autocast_dtype(kind)) if _is_autocast(states) else states

    def logits(self, states: Tensor) -> Logits:
        """The logits of some rows of `states`."""
        if self.linear is None:
            return Logits(states)
        weight = _whole(self.linear.weight)
        bias = None if self.linear.bias is None else _whole(self.linear.bias)
        return Logits(states.to(weight.device), weight, bias, self.squash.scale, self.squash.cap)


def _plain_linear(head: Any) -> nn.Linear | None:
    if saved := getattr(head, "modules_to_save", None):  # PEFT trains a copy of the head.
        head = saved[head.active_adapters[0]]
    is_plain = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward
    return head if is_plain and not head.weight.is_meta else None


def _is_autocast(states: Tensor) -> bool:
    return torch.is_autocast_enabled(states.device.type) and states.dtype != torch.float64


def _whole(weight: Any) -> Tensor:
    """Gather a weight that FSDP has sharded. Its gradient is averaged over the ranks."""
    if not hasattr(weight, "full_tensor"):
        return weight
    from torch.distributed.tensor import Partial

    return weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)
