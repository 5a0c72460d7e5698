"""Pack prompts into rows without padding, as prefix trees in which a shared prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from offprints.shared.lm.prefix_tree import PrefixTree, tree_limits, tree_obstacle

from .heads import Architecture, uncompiled

# Tokens that a row may have beyond its longest prompt. More would save little, as attention
# costs the square of a row's length.
_EXTRA_TOKENS = 192


@dataclass(frozen=True)
class PackedRow:
    """One row of a forward pass.

    Attributes:
        tree: The tokens of its prompts.
        ends: By the prompt's index, the place of its last token in the row.
    """

    tree: PrefixTree = field(default_factory=PrefixTree)
    ends: dict[int, int] = field(default_factory=dict)

    @classmethod
    def single(cls, index: int, prompt: Sequence[int]) -> "PackedRow":
        """A row with one prompt."""
        row = cls()
        row.add(index, prompt)
        return row

    @property
    def longest(self) -> int:
        """The length of its longest prompt."""
        return max(self.tree.positions[end] for end in self.ends.values()) + 1

    def add(self, index: int, prompt: Sequence[int]) -> None:
        """Add the prompt with this index."""
        self.ends[index] = self.tree.add(prompt)[-1]

    def inputs(self, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """A model's arguments. A row without branches needs no custom mask, and suits any model."""
        if len(self.tree) > self.longest:
            return self.tree.inputs(dtype, device)
        tokens = torch.tensor([self.tree.tokens], device=device)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def pack_for_model(
    model: nn.Module, architecture: Architecture, prompts: Sequence[Sequence[int]]
) -> list[PackedRow]:
    """Pack the prompts as far as this model then gives each the output that it has alone."""
    with uncompiled():
        options = architecture.forward_options
        if len(prompts) == 1 or tree_obstacle(model, return_dict=True, **options):
            return [PackedRow.single(index, prompt) for index, prompt in enumerate(prompts)]
    limits = tree_limits(model)
    return pack_prompts(prompts, max_prompt=limits.sequence, max_row=limits.row)


def pack_prompts(
    prompts: Sequence[Sequence[int]], *, max_prompt: int, max_row: int
) -> list[PackedRow]:
    """Put every prompt into a row. One of more than `max_prompt` tokens has a row to itself."""
    rows: list[PackedRow] = []
    alone: list[PackedRow] = []
    # Sorting makes neighbours of the prompts that share most.
    for index, prompt in sorted(enumerate(prompts), key=lambda pair: list(pair[1])):
        if len(prompt) > max_prompt:
            alone.append(PackedRow.single(index, prompt))
        elif rows and _has_room(rows[-1], prompt, max_row):
            rows[-1].add(index, prompt)
        else:
            rows.append(PackedRow.single(index, prompt))
    return rows + alone


def _has_room(row: PackedRow, prompt: Sequence[int], max_row: int) -> bool:
    size = len(row.tree) + len(prompt) - len(row.tree.find(prompt))
    return size <= min(max_row, max(len(prompt), row.longest) + _EXTRA_TOKENS)
