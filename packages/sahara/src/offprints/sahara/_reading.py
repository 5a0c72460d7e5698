"""What a model says at the end of each prompt, with the prompts packed where that is exact."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ._anatomy import Anatomy, uncompiled
from ._self_check import MISFITS, agree
from ._tree import Tree, grow_trees

# Lengths past which a model attends or rotates in another way, which a tree's mask would override.
_LIMITS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings")


class Reading(NamedTuple):
    """Logits, and hidden states after the final norm. Both are `(..., prompts, size)`."""

    logits: Tensor
    hidden: Tensor


@torch.no_grad()
def read(model: nn.Module, anatomy: Anatomy, tree: Tree) -> Reading:
    """Run one row. The first axis of the result is the batch that reaches the model's end."""
    decoder, hidden = anatomy.decoder, []

    def keep_ends(_: nn.Module, arguments: tuple) -> tuple:
        hidden.append(arguments[0][:, tree.ends])
        return hidden[0], *arguments[1:]

    inputs = tree.inputs(decoder.dtype, decoder.device) | anatomy.bare
    with decoder.get_output_embeddings().register_forward_pre_hook(keep_ends), uncompiled():
        logits = model(**inputs, return_dict=True).logits
    return Reading(logits, hidden[0])


def trusted_trees(
    model: nn.Module, anatomy: Anatomy, prompts: Sequence[Sequence[int]]
) -> tuple[list[Tree], list[Reading]]:
    """Pack the prompts, and read them. A tree that changes what the model says is taken apart."""
    trees, readings = [], []
    for tree in grow_trees(prompts, longest=_longest(anatomy)):
        if (reading := _read_if_exact(model, anatomy, tree)) is not None:
            trees.append(tree)
            readings.append(reading)
        else:
            trees += (singles := [tree.single(index) for index in tree.paths])
            readings += [read(model, anatomy, single) for single in singles]
    return trees, readings


def _longest(anatomy: Anatomy) -> float:
    config = anatomy.decoder.config.get_text_config()
    # Recurrent and convolutional layers heed no mask, and GPT-Neo's window counts along the row.
    parts = (part for block in anatomy.blocks for part in block.modules())
    is_hybrid = len(anatomy.sites) < len(anatomy.blocks) or any(
        isinstance(p, nn.Conv1d) for p in parts
    )
    takes_masks = config._attn_implementation in ("eager", "sdpa")
    if is_hybrid or hasattr(config, "window_size") or not takes_masks:
        return 0
    return min(getattr(config, name, None) or math.inf for name in _LIMITS)


def _read_if_exact(model: nn.Module, anatomy: Anatomy, tree: Tree) -> Reading | None:
    if len(tree.paths) == 1:
        return read(model, anatomy, tree)
    try:
        reading = read(model, anatomy, tree)
    except torch.OutOfMemoryError:
        raise
    except MISFITS:
        return None
    for place, index in enumerate(tree.paths):
        alone = read(model, anatomy, tree.single(index))
        if not agree(reading.hidden[0, place], alone.hidden[0, 0]):
            return None
    return reading
