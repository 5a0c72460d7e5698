"""A forward pass that gives the logits and the hidden state at each prompt's last token."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.lm.scoring import head_at

from .heads import Architecture, uncompiled
from .packing import PackedRow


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
    with head_at(decoder.get_output_embeddings(), ends.flatten()) as selection, uncompiled():
        logits = selection.logits(model(**inputs, return_dict=True))
    if selection.hidden is None:
        raise InputError(
            f"{type(decoder).__name__} does not call its LM head as a module, so its final hidden "
            "states cannot be read. Use another model."
        )
    return LastToken(logits.unflatten(0, ends.shape), selection.hidden.unflatten(0, ends.shape))
