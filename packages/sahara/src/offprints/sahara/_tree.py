"""Several prompts as one row of tokens, in which a beginning that they share stands once.

A token attends only to its ancestors, and keeps the position that it has in its prompt. So each
prompt gives what it would alone, and there is no padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Tokens that a tree may have beyond its longest prompt. More would save little, as attention
# costs the square of a row's length.
_ROOM = 192


@dataclass(frozen=True)
class Tree:
    """One row.

    Attributes:
        tokens: The token of each node.
        paths: By the prompt's index, its nodes in order.
    """

    tokens: list[int]
    paths: dict[int, list[int]]

    @classmethod
    def of(cls, index: int, prompt: Sequence[int]) -> "Tree":
        return cls(list(prompt), {index: list(range(len(prompt)))})

    @property
    def ends(self) -> list[int]:
        return [path[-1] for path in self.paths.values()]

    def single(self, index: int) -> "Tree":
        """One of its prompts, alone."""
        return Tree.of(index, [self.tokens[node] for node in self.paths[index]])

    def inputs(self, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """A model's arguments. One prompt needs no mask of ours, and so suits any attention."""
        tokens = torch.tensor([self.tokens], device=device)
        if len(self.tokens) == max(map(len, self.paths.values())):
            return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        size = len(self.tokens)
        positions, related = torch.zeros(size, dtype=torch.long), torch.eye(size, dtype=torch.bool)
        for path in map(torch.tensor, self.paths.values()):
            positions[path] = torch.arange(len(path))
            related[path[:, None], path] = True
        # An ancestor stands before its descendants in the row.
        mask = torch.zeros(size, size, dtype=dtype)
        mask.masked_fill_(~related.tril(), torch.finfo(dtype).min)
        return {
            "input_ids": tokens,
            "position_ids": positions[None].to(device),
            "attention_mask": mask[None, None].to(device),
        }


def grow_trees(prompts: Sequence[Sequence[int]], *, longest: float) -> list[Tree]:
    """Put every prompt into a tree. One of more than `longest` tokens has its own."""
    alone = [Tree.of(index, own) for index, own in enumerate(prompts) if len(own) > longest]
    trees: list[Tree] = []
    previous: list[int] = []
    # In sorted order, no prompt shares more with an earlier one than with the one just before it.
    for prompt, index in sorted((list(own), i) for i, own in enumerate(prompts)):
        if len(prompt) > longest:
            continue
        if not (trees and _graft(trees[-1], previous, index, prompt)):
            trees.append(Tree.of(index, prompt))
        previous = trees[-1].paths[index]
    return trees + alone


def _graft(tree: Tree, branch: list[int], index: int, prompt: list[int]) -> bool:
    """Add a prompt where it leaves a branch, if there is room."""
    pairs = enumerate(zip(branch, prompt, strict=False))
    differences = (at for at, (node, token) in pairs if tree.tokens[node] != token)
    shared = next(differences, min(len(branch), len(prompt)))
    size = len(tree.tokens) + len(prompt) - shared
    if size > max(len(prompt), *map(len, tree.paths.values())) + _ROOM:
        return False
    tree.paths[index] = [*branch[:shared], *range(len(tree.tokens), size)]
    tree.tokens.extend(prompt[shared:])
    return True
