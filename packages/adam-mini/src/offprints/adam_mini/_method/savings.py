"""What a plan saves: its weights, blocks and bytes, beside AdamW's."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._math.update import variance_dtype
from .options import Momentum, takes_int8
from .plan import group_by_pattern, plan


@dataclass(frozen=True)
class Row:
    """Parameters that differ only in their layer's number. The counts are for all of them."""

    name: str
    role: str
    rule: str
    guessed: bool
    shape: tuple[int, ...]
    tensors: int
    weights: int
    blocks: int
    adamw_bytes: int
    adam_mini_bytes: int


@dataclass(frozen=True)
class Savings:
    """The optimiser state of a whole model."""

    model: str
    architecture: str
    dtype: str
    weights: int
    blocks: int
    adamw_bytes: int
    adam_mini_bytes: int
    parameters: list[Row]


def savings(
    name: str, model: nn.Module, dtype: str, momentum: Momentum = "full", **options: Any
) -> Savings:
    """Count the state for training all of `model` in `dtype`. `options` go to `plan`."""
    with warnings.catch_warnings(action="ignore"):  # The rows say what was guessed.
        entries = plan(model, **options)
    weight_bytes = getattr(torch, dtype).itemsize
    variance_bytes = variance_dtype(getattr(torch, dtype)).itemsize
    rows = []
    for pattern, entry, names in group_by_pattern(entries):
        weights, blocks = len(names) * math.prod(entry.shape), len(names) * entry.blocks
        momentum_bytes = weight_bytes * weights
        if momentum == "int8" and takes_int8(entry._partition):
            momentum_bytes = weights + variance_bytes * len(names) * entry._partition.neurons
        row = Row(
            name=pattern,
            role=entry.role,
            rule=entry.rule,
            guessed=entry.guessed,
            shape=entry.shape,
            tensors=len(names),
            weights=weights,
            blocks=blocks,
            adamw_bytes=2 * weight_bytes * weights,
            adam_mini_bytes=momentum_bytes + variance_bytes * blocks,
        )
        rows.append(row)
    totals = {
        field: sum(getattr(row, field) for row in rows)
        for field in ("weights", "blocks", "adamw_bytes", "adam_mini_bytes")
    }
    return Savings(name, type(model).__name__, dtype, parameters=rows, **totals)
