"""Train the same network with each norm, at each depth, over several seeds."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Batch, Data

from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache
from offprints.shared.torch_utils import tensor_digest
from offprints.shared.validate import check_limit

from .._method.config import ARMS, MOST_DEPTH, MOST_SEEDS, Arm, Recipe
from .._method.recommend import chance_level
from .._method.result import Comparison, Run
from .memory import check_memory
from .network import GraphSource
from .trainer import MASKS, split, train
from .transform import unpack_graph

_DEFAULTS = Recipe()
_TRAINING_VERSION = "0.1.0"  # The last release that changed what a run gives. It is in each key.


def compare(
    data: Data | Iterable[Data],
    *,
    norms: Sequence[str] = ARMS,
    depths: Sequence[int] = (2, 8),
    seeds: Sequence[int] = (0, 1, 2),
    recipe: Recipe = _DEFAULTS,
    cache: str | Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    ignore_size: bool = False,
) -> Comparison:
    """Find out whether a norm helps on your data, on its device.

    Args:
        data: One graph with `x` and a class `y` for each node, or several with a class each. A
            negative class is none. Without `train_mask`, `val_mask` and `test_mask`, each seed
            splits each class into 60%, 20% and 20%.
        norms: Any of "none", "batch", "pair", "graph", "graphnormv2", and "orthonormal" for
            GraphNormV2 with the paper's basis. "residual" is an initial residual with no norm,
            and "batch+residual" has both.
        depths: Numbers of message-passing layers.
        seeds: One run each. A seed gives every norm the same split and starting weights.
        recipe: The network and its training.
        cache: A folder that keeps finished runs, so that the same call resumes.
        progress: Called with the runs done and their total.
        ignore_size: Start even if the deepest network seems too large for this machine.
    """
    for name, values in (("norms", norms), ("depths", depths), ("seeds", seeds)):
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"`{name}` is {values!r}. Give a list of the {name} to try.")
    norms = list(dict.fromkeys(norms))
    for name, numbers, most in (("depths", depths, MOST_DEPTH), ("seeds", seeds, MOST_SEEDS)):
        check_limit(f"The number of {name}", operator.length_hint(numbers), most)
    depths, seeds = (list(dict.fromkeys(map(int, numbers))) for numbers in (depths, seeds))
    if not (norms and depths and seeds) or min(depths) < 1 or min(seeds) < 0:
        raise InputError("Give at least one norm, one depth of 1 or more, and one seed from 0.")
    check_limit("A depth", max(depths), MOST_DEPTH)
    for norm in norms:
        Arm.named(norm)
    joined = _joined(data)
    labels = joined["y"][split(joined, seeds[0])[1]]  # Every seed validates on as many of a class.
    chance = chance_level(int(labels.bincount().max()), len(labels))
    if joined.batch is None and recipe.batch_size:
        raise InputError("One graph is trained on whole. Leave out the batch size.")
    has_batch_norm = (
        any(Arm.named(norm).norm == "batch" for norm in norms) and joined.batch is not None
    )
    if has_batch_norm and (recipe.batch_size or 64) < 3 and joined.batch.bincount().min() == 1:
        raise InputError("Batch norm cannot train on one node alone. Use batches of 3 or more.")
    if not ignore_size:
        check_memory(joined, max(depths), recipe, training=True)
    source, store = GraphSource(joined, recipe), Cache(cache or None)
    setting = _digest(joined), recipe, _TRAINING_VERSION, torch.__version__
    cases, runs = list(itertools.product(seeds, depths, norms)), []
    for seed, depth, norm in cases:
        if progress:
            progress(len(runs), len(cases))
        key = *setting, norm, depth, seed
        stored = store.get(key)
        runs.append(Run(**stored) if stored else train(source, norm, depth, seed, recipe))
        if not stored:
            store.put(key, runs[-1])
    return Comparison(tuple(runs), chance)


def _joined(data: Any) -> Data:
    """Check the data and join it into one `Data`. It has a batch vector only for graph labels."""
    if not isinstance(data, Data):
        if not (graphs := list(data)):
            raise InputError("There are no graphs. Give one with node labels, or several.")
        data = graphs[0] if len(graphs) == 1 else Batch.from_data_list(graphs)
    edge_index, nodes, weights = unpack_graph(data)
    if data.is_directed():
        raise InputError("The graph is directed. Apply PyG's `ToUndirected()` to it first.")
    x, y = data.x, data.y
    if x is None or x.ndim != 2 or not x.numel() or not x.isfinite().all():
        raise InputError("data.x must hold finite features, of shape (nodes, features).")
    count, unit = (nodes, "node") if data.batch is None else (int(data.batch.max()) + 1, "graph")
    if not isinstance(y, torch.Tensor) or y.numel() != count or (y != y.long()).any():
        raise InputError(
            f"data.y must hold a whole number, its class, for each of {count} {unit}s."
        )
    if data.batch is not None and len(data.batch.unique()) < count:
        raise InputError("A graph has no nodes. Leave it out.")
    y = y.flatten().long()
    if len(classes := y[y >= 0].unique()) < 2:
        raise InputError("The labels hold fewer than two classes, so there is nothing to learn.")
    return Data(
        x=x.detach() if x.dtype == torch.float64 else x.detach().float(),
        y=torch.where(y < 0, -1, torch.searchsorted(classes, y)),
        edge_index=edge_index,
        edge_weight=weights,
        batch=data.batch,
        **{mask: data[mask] for mask in MASKS if mask in data},
    )


def _digest(data: Data) -> str:
    """A hash of all the graph's tensors, for the cache key."""
    parts = []
    for name, tensor in sorted(data.to_dict().items()):
        parts += [f"{name} {tensor.dtype} {tensor.device.type} {tuple(tensor.shape)}", tensor]
    return tensor_digest(parts)
