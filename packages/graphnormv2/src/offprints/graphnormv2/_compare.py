"""Train the same network with each norm, at each depth, over several seeds."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Batch, Data

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache
from offprints.shared.stats import Estimate

from ._memory import check_memory
from ._network import Source
from ._options import ARMS, Arm, Recipe
from ._training import MASKS, Run, split, train
from ._transform import graph_of

_DEFAULTS = Recipe()


@public
@dataclass(frozen=True)
class Comparison:
    """The runs of `compare`. An estimate has a `mean`, and the `margin` of its 95% interval."""

    runs: tuple[Run, ...]

    @property
    def norms(self) -> list[str]:
        """In the order asked for."""
        return list(dict.fromkeys(run.norm for run in self.runs))

    @property
    def depths(self) -> list[int]:
        """Rising."""
        return sorted({run.depth for run in self.runs})

    def accuracy(self, norm: str, depth: int) -> Estimate:
        """Test accuracy over the seeds."""
        return Estimate.of(self._accuracies(norm, depth))

    def lead(self, norm: str, other: str, depth: int) -> Estimate:
        """One norm's accuracy minus another's, paired by seed."""
        pairs = zip(self._accuracies(norm, depth), self._accuracies(other, depth), strict=True)
        return Estimate.of([first - second for first, second in pairs])

    def _accuracies(self, norm: str, depth: int) -> list[float]:
        found = [run.accuracy for run in self.runs if (run.norm, run.depth) == (norm, depth)]
        if not found:
            raise InputError(f"No run has {norm!r} at depth {depth}: see `norms` and `depths`.")
        return found

    def __repr__(self) -> str:
        rows = [("norm", [f"depth {depth}" for depth in self.depths])] + [
            (norm, [f"{self.accuracy(norm, depth):.3f}" for depth in self.depths])
            for norm in self.norms
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(
            name.ljust(width) + "".join(cell.rjust(16) for cell in cells) for name, cells in rows
        )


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
    norms = list(dict.fromkeys(norms))
    depths, seeds = (list(dict.fromkeys(map(int, each))) for each in (depths, seeds))
    if not (norms and depths and seeds) or min(depths) < 1 or min(seeds) < 0:
        raise InputError("Give at least one norm, one depth of 1 or more, and one seed from 0.")
    for norm in norms:
        Arm.named(norm)
    joined = _joined(data)
    split(joined, seeds[0])
    if joined.batch is None and recipe.batch_size:
        raise InputError("One graph is trained on whole. Leave out the batch size.")
    is_batched = any(Arm.named(norm).norm == "batch" for norm in norms) and joined.batch is not None
    if is_batched and (recipe.batch_size or 64) < 3 and joined.batch.bincount().min() == 1:
        raise InputError("Batch norm cannot train on one node alone. Use batches of 3 or more.")
    if not ignore_size:
        check_memory(joined, max(depths), recipe, training=True)
    source, store = Source(joined, recipe), Cache(Path(cache)) if cache else None
    setting = _digest(joined), recipe, version("offprints-graphnormv2"), torch.__version__
    cases, runs = list(itertools.product(seeds, depths, norms)), []
    for seed, depth, norm in cases:
        if progress:
            progress(len(runs), len(cases))
        key = *setting, norm, depth, seed
        stored = store.get(key) if store else None
        runs.append(Run(**stored) if stored else train(source, norm, depth, seed, recipe))
        if store and not stored:
            store.put(key, runs[-1])
    return Comparison(tuple(runs))


def _joined(data: Any) -> Data:
    """One graph, which has a batch vector only if the labels are the graphs'."""
    if not isinstance(data, Data):
        if not (graphs := list(data)):
            raise InputError("There are no graphs. Give one with node labels, or several.")
        data = graphs[0] if len(graphs) == 1 else Batch.from_data_list(graphs)
    edge_index, nodes, weights = graph_of(data)
    if data.is_directed():
        raise InputError("The graph is directed. Apply PyG's `ToUndirected()` to it first.")
    x, y = data.x, data.y
    if x is None or x.ndim != 2 or not x.numel() or not x.isfinite().all():
        raise InputError("data.x must hold finite features, of shape (nodes, features).")
    count, each = (nodes, "node") if data.batch is None else (int(data.batch.max()) + 1, "graph")
    if not isinstance(y, torch.Tensor) or y.numel() != count or (y != y.long()).any():
        raise InputError(
            f"data.y must hold a whole number, its class, for each of {count} {each}s."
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
    digest = hashlib.sha256()
    for name, tensor in sorted(data.to_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tensor.device.type} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
