"""The part of a batch that the teacher has to read. Positions index the flattened batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Inputs = Mapping[str, Any]

# The inputs of a packed batch that follow from its position ids.
BOUNDARY_INPUTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


def needed_rows(inputs: Inputs, positions: Tensor) -> tuple[Inputs, Tensor]:
    """The rows that hold `positions`, without spare padding, and the positions in those rows."""
    if inputs.keys() != {"input_ids", "attention_mask"} or not len(positions):
        return inputs, positions  # Other inputs may describe the batch as a whole.
    width = inputs["input_ids"].shape[1]
    rows, new_rows = (positions // width).unique(return_inverse=True)
    if len(rows) == len(inputs["input_ids"]):
        return inputs, positions
    columns = positions % width
    end = int(torch.cat([inputs["attention_mask"][rows].nonzero()[:, 1], columns]).max()) + 1
    return {name: part[rows, :end] for name, part in inputs.items()}, new_rows * end + columns


def is_packed(inputs: Inputs) -> bool:
    """Whether position ids mark where sequences begin, as with `bfd` packing or `padding_free`."""
    return inputs.keys() - BOUNDARY_INPUTS == {"input_ids", "position_ids"}


def needed_sequences(
    inputs: Inputs, positions: Tensor, are_separate: bool
) -> tuple[Inputs, Tensor]:
    """As `needed_rows`, for a packed batch. Of a single row, only the needed sequences are kept.

    Args:
        are_separate: Whether the model keeps a row's sequences apart. If not, a row stays whole.
    """
    ids, position_ids = inputs["input_ids"], inputs["position_ids"]
    is_flat = len(ids) == 1
    if not len(positions) or (is_flat and not are_separate):
        return inputs, positions
    rows = torch.arange(ids.numel(), device=ids.device) // ids.shape[1]
    parts = (position_ids.flatten() == 0).cumsum(0) if is_flat else rows
    kept = torch.isin(parts, parts[positions]).nonzero()[:, 0]
    if len(kept) == ids.numel():
        return inputs, positions

    shape = (1, -1) if is_flat else (-1, ids.shape[1])
    ids, position_ids = (part.flatten()[kept].view(shape) for part in (ids, position_ids))
    is_start = position_ids.flatten() == 0
    edges = torch.nn.functional.pad(is_start.nonzero()[:, 0], (0, 1), value=len(kept)).int()
    changed = {
        **{"input_ids": ids, "position_ids": position_ids},
        **{"cu_seq_lens_q": edges, "cu_seq_lens_k": edges},
        "seq_idx": (is_start.cumsum(0) - 1).int().view(shape),
    }
    found = {name: changed.get(name, value) for name, value in inputs.items()}
    return found, torch.searchsorted(kept, positions)
