"""Lay a batch of pairs out so that a prompt is computed once and little is padding.

TRL hands over `2B` padded sequences, chosen first. Here a pair becomes one run of tokens:

    tokens      p p p c c c r r        p: the prefix that both sequences share
    positions   0 1 2 3 4 5 3 4        c, r: the rest of the chosen and the rejected one

Several runs sit side by side in a row, under a mask that keeps them apart.
"""

import heapq
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..lm.prefix_tree import additive_mask
from .flex import block_mask

_MASKED_SLOWDOWN = 2  # Of attention under a mask against the flash kernel, on a GPU. An estimate.


@dataclass(frozen=True)
class Layout:
    """What to call the model with, and where each token of the padded batch went.

    Attributes:
        inputs: The model's keyword arguments, for a grid of `(rows, width)` tokens.
        slots: Each token's index in the flattened grid, shape `(2B, T)`. Arbitrary at padding.
        is_flex: The model must be called inside `flex_attention_in`.
    """

    inputs: dict[str, Tensor]
    slots: Tensor
    is_flex: bool = False


@dataclass(frozen=True)
class _Run:
    """One sequence, or two that share a prefix, and the tokens that they take together."""

    sequences: tuple[int, ...]
    size: int


def padded_layout(input_ids: Tensor, attention_mask: Tensor) -> Layout:
    """Leave the batch as it came: one sequence a row."""
    slots = torch.arange(input_ids.numel(), device=input_ids.device).view_as(input_ids)
    return Layout({"input_ids": input_ids, "attention_mask": attention_mask}, slots)


def packed_layout(
    input_ids: Tensor,
    attention_mask: Tensor,
    *,
    token_cost: float,
    max_width: int,
    dtype: torch.dtype,
    multiple_of: int = 1,
    flex: bool = False,
) -> Layout:
    """Find the cheapest layout of a batch.

    A grid costs `rows * width * (token_cost + width)`, as attention under a dense mask is
    quadratic in the width. Fewer rows waste less on padding and more on attention, and sharing a
    short prompt between two long answers does not pay, so all of these are priced. So are the
    padded rows themselves, which need no mask and so only half of the attention. On a GPU they
    also get the flash kernel, which no mask does.

    Args:
        input_ids: Shape `(2B, T)`, the chosen sequences and then the rejected ones.
        attention_mask: Shape `(2B, T)`, zero at padding.
        token_cost: One token's way through the weights, in units of attending to one token.
        max_width: The widest row that the model can take.
        dtype: That of the additive mask.
        multiple_of: Round the width up to a multiple of this.
        flex: Give a block mask for `flex_attention_in`, which pays only for what tokens see.
    """
    ids, real = input_ids.cpu(), attention_mask.bool().cpu()
    if (real[:, 1:] > real[:, :-1]).any():  # A custom collator has padded on the left.
        return padded_layout(input_ids, attention_mask)
    lengths = real.sum(dim=1).tolist()
    singles = [_Run((index,), length) for index, length in enumerate(lengths)]
    slowdown = 1 if input_ids.is_cpu else _MASKED_SLOWDOWN

    best, least = None, ids.numel() * (token_cost + ids.shape[1] / 2)
    for runs in (_pair_runs(ids, real, lengths), singles):
        if sum(run.size for run in runs) * token_cost >= least:
            continue  # No way to deal these runs can win.
        seen = sum(run.size**2 for run in runs) / 2
        for count in range(1, len(runs) + 1):
            rows, widest = _balance(runs, count)
            width = -(-widest // multiple_of) * multiple_of
            cost = count * width * token_cost + slowdown * (seen if flex else count * width**2)
            if width <= max_width and cost < least:
                best, least = (rows, width), cost
    if best is None:  # No real token can see the padding that follows it.
        return padded_layout(input_ids, torch.ones_like(attention_mask))
    return _fill(*best, ids, lengths, input_ids.device, None if flex else dtype)


def _pair_runs(ids: Tensor, real: Tensor, lengths: list[int]) -> list[_Run]:
    pairs = len(ids) // 2
    same = (ids[:pairs] == ids[pairs:]) & real[:pairs] & real[pairs:]
    return [
        _Run((index, index + pairs), lengths[index] + lengths[index + pairs] - shared)
        for index, shared in enumerate(same.cumprod(dim=1).sum(dim=1).tolist())
    ]


def _balance(runs: list[_Run], count: int) -> tuple[list[list[_Run]], int]:
    """Deal the runs into `count` rows, longest first, each to the emptiest row."""
    rows: list[list[_Run]] = [[] for _ in range(count)]
    loads = [(0, row) for row in range(count)]
    for run in sorted(runs, key=lambda run: -run.size):
        load, row = loads[0]
        rows[row].append(run)
        heapq.heapreplace(loads, (load + run.size, row))
    return rows, max(loads)[0]


def _fill(
    rows: list[list[_Run]],
    width: int,
    ids: Tensor,
    lengths: list[int],
    device: torch.device,
    dtype: torch.dtype | None,
) -> Layout:
    """Write the runs into a grid. Without a `dtype` for a dense mask, it gets a block mask."""
    slots = torch.zeros(ids.shape, dtype=torch.long)
    # For each token of the flattened grid: its id and position, where its run begins, and the span
    # that it must not see. Filler is a run of its own, so that its softmax is defined.
    tokens, positions, starts, gap_starts, gap_ends = table = torch.zeros(
        5, len(rows) * width
    ).long()
    starts += torch.arange(width).repeat(len(rows))
    for row, runs in enumerate(rows):
        start = row * width
        for run in runs:
            first, end = run.sequences[0], start + run.size
            middle = start + lengths[first]
            slots[first, : lengths[first]] = torch.arange(start, middle)
            starts[start:end] = start % width
            for second in run.sequences[1:]:
                shared = lengths[second] - (end - middle)
                slots[second, :shared] = slots[first, :shared]
                slots[second, shared : lengths[second]] = torch.arange(middle, end)
                gap_starts[middle:end] = start % width + shared
                gap_ends[middle:end] = start % width + lengths[first]
            start = end
    is_real = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    tokens[slots[is_real]] = ids[is_real]
    positions[slots[is_real]] = is_real.nonzero()[:, 1]
    tokens, positions, starts, gap_starts, gap_ends = table.to(device).view(5, len(rows), width)

    def sees(row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_gap = (key >= gap_starts[row, query]) & (key < gap_ends[row, query])
        return (key >= starts[row, query]) & (key <= query) & ~in_gap

    if dtype is None:
        mask: Any = block_mask(sees, len(rows), width, device)
    else:
        places, numbers = torch.arange(width, device=device), torch.arange(len(rows), device=device)
        mask = additive_mask(sees(numbers[:, None, None], places[:, None], places), dtype)
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
    return Layout(inputs, slots.to(device), is_flex=dtype is None)
