"""Run a model up to its LM head, so that the loss can compute the logits in chunks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm.model_info import unwrap_model
from offprints.shared.lm.scoring import LogitSoftcap, head_at
from offprints.shared.trainer.capabilities import probe_capabilities
from offprints.shared.trainer.weights import keep_trainable

from .._math.chunked import LazyLogits


@dataclass(frozen=True)
class LMHead:
    """A model's LM head, which maps its last hidden states to logits.

    Attributes:
        options: Keyword arguments for each of the model's forward passes.
        linear: The head as a plain linear layer. None if it cannot be applied outside the model's
            forward pass, which then computes all the logits.
        softcap: The scaling or soft cap that the model applies to the head's output.
    """

    options: Mapping[str, Any]
    linear: nn.Linear | None
    softcap: LogitSoftcap

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> Self:
        """Find the head, and check on a trial batch that it gives the model's own logits."""
        unwrapped = unwrap_model(model)
        keep_trainable(unwrapped)
        linear = _plain_linear(unwrapped.get_output_embeddings())
        try:
            capabilities = probe_capabilities(
                model, unwrapped, device, select=linear is not None, pack=False, matrix=linear
            )
        except InputError as error:
            raise InputError(
                "The model's `forward` is patched so that a copy still runs the original. Load the "
                "starting model a second time, and pass it as `teacher_model`."
            ) from error
        options = {"use_cache": False, **capabilities.options}
        softcap = capabilities.softcap
        return cls(options, linear if softcap else None, softcap or LogitSoftcap())

    def states(self, model: nn.Module, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """Run the model, and give the head's input at `positions`, shape `(n, width)`.

        Without `linear`, they are the logits. Positions index the flattened batch.
        """
        with head_at(self.linear, positions, limit=1) as selection:
            output = model(**{**inputs, **self.options})
        if self.linear is None:
            return selection.logits(output)
        states = selection.hidden
        assert states is not None  # `of` has seen the model call its head.
        if hasattr(model, "unshard"):
            # FSDP gathers its weights for the backward pass only when that reaches the output.
            states = states + output.logits[..., :0].sum().to(states.dtype)
        device_type = states.device.type
        return states.to(torch.get_autocast_dtype(device_type)) if _is_autocast(states) else states

    def logits(self, states: Tensor) -> LazyLogits:
        """The logits that follow from the result of `states`, not yet computed."""
        if self.linear is None:
            return LazyLogits(states)
        weight = _unsharded(self.linear.weight)
        bias = None if self.linear.bias is None else _unsharded(self.linear.bias)
        return LazyLogits(states.to(weight.device), weight, bias, self.softcap)


def _plain_linear(head: Any) -> nn.Linear | None:
    if saved := getattr(head, "modules_to_save", None):  # PEFT trains a copy of the head.
        head = saved[head.active_adapters[0]]
    is_plain = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward
    return head if is_plain and not head.weight.is_meta else None


def _is_autocast(states: Tensor) -> bool:
    return torch.is_autocast_enabled(states.device.type) and states.dtype != torch.float64


def _unsharded(weight: Any) -> Tensor:
    """Gather a weight that FSDP has sharded. Its gradient is averaged over the ranks."""
    if not hasattr(weight, "full_tensor"):
        return weight
    from torch.distributed.tensor import Partial

    return weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)
