"""A forward pass that gives the logits and the hidden state at each prompt's last token."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm.scoring import head_at

from .heads import Architecture, replace_input, uncompiled
from .packing import PackedRow

_WEIGHTS_AT_ONCE = 2**26


class LastToken(NamedTuple):
    """Logits, and hidden states after the final norm. Both are `(copies, prompts, size)`."""

    logits: Tensor
    hidden: Tensor


@torch.no_grad()
def run_row(
    model: nn.Module, architecture: Architecture, row: PackedRow, *, copies: int = 1
) -> LastToken:
    """Run one row. `copies` is the batch size at the LM head, if hooks copy the row on the way."""
    decoder = architecture.decoder
    inputs = row.inputs(decoder.dtype, decoder.device) | architecture.forward_options
    ends = torch.arange(copies)[:, None] * len(row.tree) + torch.tensor(list(row.ends.values()))
    head = decoder.get_output_embeddings()
    with head_at(head, ends.flatten()) as selection, _in_float32(head), uncompiled():
        logits = selection.logits(model(**inputs, return_dict=True))
    if selection.hidden is None:
        raise InputError(
            f"{type(decoder).__name__} does not call its LM head as a module, so its final hidden "
            "states cannot be read. Use another model."
        )
    return LastToken(logits.unflatten(0, ends.shape), selection.hidden.unflatten(0, ends.shape))


def with_other_rounding(architecture: Architecture) -> Any:
    """A context in which the first block's input moves by about its last bit.

    Every later step then rounds differently, as it does after any ablation.
    """

    def jitter(hidden: Tensor) -> Tensor:
        is_cast = torch.is_autocast_enabled(hidden.device.type)
        dtype = torch.get_autocast_dtype(hidden.device.type) if is_cast else hidden.dtype
        noise = torch.rand(hidden.shape, generator=torch.Generator().manual_seed(0)) - 0.5
        return hidden + hidden * noise.to(hidden) * torch.finfo(dtype).eps

    return replace_input(architecture.blocks[0], jitter)


def _in_float32(head: nn.Module) -> Any:
    """A context in which a plain LM head gives float32. In bfloat16, logits near 16 step by 0.1."""

    def project(_: nn.Module, arguments: tuple, logits: Tensor) -> Tensor:
        linear: Any = head
        if logits.dtype.itemsize >= 4 or linear.weight.is_meta:
            return logits
        hidden = arguments[0].to(linear.weight.device, torch.float32)
        blocks = linear.weight.split(max(1, _WEIGHTS_AT_ONCE // linear.in_features))
        with torch.autocast(hidden.device.type, enabled=False):
            exact = torch.cat([hidden @ block.float().T for block in blocks], dim=-1)
        return exact if linear.bias is None else exact + linear.bias

    return head.register_forward_hook(project) if type(head) is nn.Linear else nullcontext()
