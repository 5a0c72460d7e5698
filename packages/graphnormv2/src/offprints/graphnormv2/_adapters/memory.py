"""Refuse a network that cannot fit, before it is built."""

from torch_geometric.data import Data

from offprints.shared import devices

from .._method.config import Recipe


def check_memory(data: Data, depth: int, recipe: Recipe, *, training: bool) -> None:
    """Refuse a network whose estimated size is above the device's free memory."""
    x = data["x"]
    rows = 8 * len(x)  # A block holds about eight tensors of node features.
    if recipe.layer == "gat":
        rows += 3 * data["edge_index"].shape[1]  # And attention three of edge features.
    if training:  # All blocks keep their tensors. A weight has a gradient and Adam's moments.
        share = 1 if data.batch is None else min(1, (recipe.batch_size or 64) / len(data["y"]))
        numbers = rows * max(1, depth * share) + 12 * depth * recipe.width
    else:
        numbers = rows + 3 * depth * recipe.width
    needed = numbers * recipe.width * x.element_size()
    what = f"A network of {depth} layers of width {recipe.width}"
    devices.check_memory(what, needed, x.device, advice="Lower either")
