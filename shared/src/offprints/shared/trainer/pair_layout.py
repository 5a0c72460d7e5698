"""Lay a batch of pairs out so that a prompt is computed once and little is padding.

TRL hands over `2B` padded sequences, chosen first. Here a pair becomes one run of tokens:

    tokens      p p p c c c r r        p: the prefix that both sequences share
    positions   0 1 2 3 4 5 3 4        c, r: the rest of the chosen and the rejected one

Several runs sit side by side in a row, which is one `PrefixTree`. This module chooses the rows.
"""

import heapq
from dataclasses import dataclass

import torch
from torch import Tensor

from ..lm.prefix_tree import ROOT, PrefixTree, additive_mask


@dataclass(frozen=True)
class Layout:
    """What to call the model with, and where each token of the padded batch went.

    Attributes:
        inputs: The model's keyword arguments, for a grid of `(rows, width)` tokens.
        slots: Each token's index in the flattened grid, shape `(2B, T)`. Arbitrary at padding.
    """

    inputs: dict[str, Tensor]
    slots: Tensor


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
) -> Layout:
    """Find the cheapest layout of a batch.

    A grid costs `rows * width * (token_cost + width)`, as attention under a dense mask is
    quadratic in the width. Fewer rows waste less on padding and more on attention, and sharing a
    short prompt between two long answers does not pay, so all of these are priced. So are the
    padded rows themselves, which need no mask and so only half of the attention.

    Args:
        input_ids: Shape `(2B, T)`, the chosen sequences and then the rejected ones.
        attention_mask: Shape `(2B, T)`, zero at padding.
        token_cost: One token's way through the weights, in units of attending to one token.
        max_width: The widest row that the model can take.
        dtype: That of the additive mask.
        multiple_of: Round the width up to a multiple of this.
    """
    ids, real = input_ids.cpu(), attention_mask.bool().cpu()
    if (real[:, 1:] > real[:, :-1]).any():  # A custom collator has padded on the left.
        return padded_layout(input_ids, attention_mask)
    lengths = real.sum(dim=1).tolist()
    singles = [_Run((index,), length) for index, length in enumerate(lengths)]

    best, least = None, ids.numel() * (token_cost + ids.shape[1] / 2)
    for runs in (_pair_runs(ids, real, lengths), singles):
        for count in range(1, len(runs) + 1):
            rows, widest = _balance(runs, count)
            width = -(-widest // multiple_of) * multiple_of
            cost = count * width * (token_cost + width)
            if width <= max_width and cost < least:
                best, least = (rows, width), cost
    if best is None:  # No real token can see the padding that follows it.
        return padded_layout(input_ids, torch.ones_like(attention_mask))
    return _fill(*best, input_ids, lengths, dtype)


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
    rows: list[list[_Run]], width: int, input_ids: Tensor, lengths: list[int], dtype: torch.dtype
) -> Layout:
    device, sequences = input_ids.device, input_ids.tolist()
    tokens = torch.zeros(len(rows), width, dtype=torch.long)
    positions = torch.zeros_like(tokens)
    slots = torch.zeros(input_ids.shape, dtype=torch.long)
    # Filler sees itself, so that its softmax is defined.
    visible = torch.eye(width, dtype=torch.bool, device=device).repeat(len(rows), 1, 1)
    for row, runs in enumerate(rows):
        tree = PrefixTree()
        for number, run in enumerate(runs):
            for sequence in run.sequences:
                nodes = tree.add(sequences[sequence][: lengths[sequence]], after=ROOT - number)
                slots[sequence, : len(nodes)] = torch.tensor(nodes) + row * width
        size = len(tree)
        tokens[row, :size] = torch.tensor(tree.tokens)
        positions[row, :size] = torch.tensor(tree.positions)
        visible[row, :size, :size] = tree.visibility(device=device)

    inputs = {
        "input_ids": tokens.to(device),
        "position_ids": positions.to(device),
        "attention_mask": additive_mask(visible, dtype),
    }
    return Layout(inputs, slots.to(device))
