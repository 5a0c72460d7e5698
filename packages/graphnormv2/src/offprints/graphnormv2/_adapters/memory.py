"""Refuse a network that cannot fit, before it is built."""

import psutil
import torch
from torch_geometric.data import Data

from offprints.shared.errors import InputError

from .._method.config import Recipe


def check_memory(data: Data, depth: int, recipe: Recipe, *, training: bool) -> None:
    """Refuse a network whose estimated size is above the device's total memory."""
    x = data["x"]
    rows = 8 * len(x)  # A block holds about eight tensors of node features.
    if recipe.layer == "gat":
        rows += 3 * data["edge_index"].shape[1]  # And attention three of edge features.
    if training:  # All blocks keep their tensors. A weight has a gradient and Adam's moments.
        share = 1 if data.batch is None else min(1, (recipe.batch_size or 64) / len(data["y"]))
        numbers = rows * max(1, depth * share) + 12 * depth * recipe.width
    else:
        numbers = rows + 3 * depth * recipe.width
    needed = numbers * recipe.width * (x.element_size() if training else 8)
    total = torch.cuda.mem_get_info(x.device)[1] if x.is_cuda else psutil.virtual_memory().total
    if needed > total:
        raise InputError(
            f"{depth} layers of width {recipe.width} need about {needed / 2**30:,.0f} GiB, and "
            f"there are {total / 2**30:.0f}. Lower either, or pass --ignore-size."
        )
