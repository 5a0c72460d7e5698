"""The voting classifier."""

import copy
import json
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torch_geometric.explain.algorithm.utils import clear_masks

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_float, check_int, check_limit

from .._adapters.dense import ForwardPass
from .._adapters.graph import Graph, is_edge_input, split_batch
from .._adapters.hybrids import Hybrids
from .._adapters.model import LogitsModel, ends_in_sigmoid, frozen_eval
from .._math.partition import Draw, Hash, Partition, checked_table, padding_table
from .limits import MOST_GROUPS, MOST_NODES

_ENTRIES_AT_ONCE = 2**18  # Adjacency entries in one pass. More only takes more memory.


@public
class VotingClassifier(Module):
    """A graph classifier that lets `model` predict each hybrid subgraph, and counts the votes.

    The model should have been trained on hybrids: see `train_on_hybrids`. It always votes in eval
    mode, and is left as it was.

    Args:
        model: Returns logits of shape `(graphs, classes)`, or one logit a graph. It is called as
            `model(x, edge_index, batch=batch)`, or with one `Batch` if that is what it takes.
        groups: $T$, the number of groups and so of hybrids.
        padding: $p$, the share of the groups whose pairs, edges or not, are added to a hybrid.
        hash: "md5", "sha1" or "sha256".
        table: How the padding groups are drawn: a "fixed" number for each hybrid, as we read the
            paper, or each by a "bernoulli" trial, as in its code. Or the table itself, of shape
            `(groups, groups)`, in place of `padding` and `seed`.
        seed: For the table. The same seed gives the same table in every release.
        batched: Whether hybrids run side by side. If not, each runs alone through the model's and
            the base explainer's own code: slow, but a model cannot mix them up.
        max_nodes: A larger graph is refused, as the work grows with the square of its nodes.
    """

    def __init__(
        self,
        model: Module,
        *,
        groups: int = 70,
        padding: float = 0.3,
        hash: Hash = "md5",
        table: Draw | ArrayLike = "fixed",
        seed: int = 0,
        batched: bool = True,
        max_nodes: int = 1000,
    ) -> None:
        super().__init__()
        if not isinstance(model, Module):
            raise InputError(f"`model` is a {type(model).__name__}. Give a torch.nn.Module.")
        check_choice("hash", hash, Hash)
        groups = check_int("groups", groups)
        check_limit("groups", groups, MOST_GROUPS)
        padding = check_float("padding", padding, least=0, most=1)
        self.model, self.batched, self.max_nodes = model, batched, check_int("max_nodes", max_nodes)
        check_limit("max_nodes", self.max_nodes, MOST_NODES)
        self._partition = Partition(_table(table, groups, padding, seed), hash)

    @property
    def groups(self) -> int:
        """The number of hybrids."""
        return self._partition.groups

    @property
    def table(self) -> Tensor:
        """A copy of the padding table: row i marks the groups whose pairs pad hybrid i."""
        return torch.tensor(self._partition.table)

    def forward(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The share of the hybrids that predict each class, shape `(graphs, classes)`.

        Args:
            x: The node features. They must not be computed from the edges, as degrees are.
            edge_index: Read as undirected, without repeats and self-loops.
            batch: The graph of each node, if there are several.
            inputs: Further tensors for the model. Those named `edge_...` have a row for each edge,
                and padded pairs get zeros (ones for `edge_weight`). Others have one for each node.
        """
        votes = self.class_votes(x, edge_index, batch, **inputs)
        return votes.to(share_dtype(x)) / self.groups

    def class_votes(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The number of hybrids that predict each class. The arguments are those of `forward`.

        Once `audit_isolation` passes, a row of the result can be given to `label_radius`.
        """
        edge_index, inputs = self._without_masked_edges(edge_index, inputs)
        with frozen_eval(self.model):
            graphs = split_batch(x, edge_index, batch, inputs)
            logits = [self._checked(predict(self._forward_passes(g)), g) for g in graphs]
        return torch.stack([rows.argmax(1).bincount(minlength=rows.size(1)) for rows in logits])

    def hybrid(self, graph: Data, number: int) -> Data:
        """One hybrid of a graph, with the graph's other attributes, for your own training loop."""
        number = check_int("number", number, least=0, below=self.groups)
        inputs = {name: value for name, value in graph.to_dict().items() if is_edge_input(name)}
        source = Graph.of(graph.get("x"), inputs.pop("edge_index", None), inputs)
        self._check_size(source.num_nodes)
        built = Hybrids.of(source, self._partition, np.array([number]))
        return copy.copy(graph).update({"edge_index": built.edge_index, **built.inputs})

    def train(self, mode: bool = True) -> Self:
        """Leave the model's mode alone. PyG's `Explainer` would otherwise switch it to ours."""
        self.training = mode
        return self

    def get_extra_state(self) -> Tensor:
        """For `state_dict`: the table and the hash, as the bytes of versioned JSON."""
        text = json.dumps({"version": 1, **self._partition.stored()})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """For `load_state_dict`: restore the table and the hash."""
        stored = json.loads(bytes(state.tolist()))
        check_state_version(stored["version"])
        self._partition = Partition.restore(stored)

    def extra_repr(self) -> str:
        """What `print` shows."""
        return f"groups={self.groups}, hash={self._partition.hash!r}"

    def _forward_passes(self, graph: Graph) -> Iterator[ForwardPass]:
        """A forward pass for each batch of hybrids. The batch sizes do not depend on the edges."""
        self._check_size(graph.num_nodes)
        _refuse_caches(self.model)
        model, step = LogitsModel(self.model), self._hybrids_per_pass(graph.num_nodes)
        for first in range(0, self.groups, step):
            numbers = np.arange(first, min(first + step, self.groups))
            yield ForwardPass(
                model, Hybrids.of(graph, self._partition, numbers), dense=self.batched
            )

    def _checked(self, logits: Tensor, graph: Graph) -> Tensor:
        """The hybrids' logits, unless they are one probability, which would always vote for 1."""
        is_single = logits.size(1) == 2 and not logits[:, 0].any()
        could_be = is_single and ((logits >= 0) & (logits <= 1)).all()
        if could_be and ends_in_sigmoid(next(self._forward_passes(graph))):
            raise InputError(
                "The model's one output is a probability, and would be read as a logit. Take the "
                "sigmoid off."
            )
        return logits

    def _hybrids_per_pass(self, nodes: int) -> int:
        """How many hybrids go into one forward pass."""
        together = self.batched and LogitsModel(self.model).takes_batches
        return min(self.groups, max(1, _ENTRIES_AT_ONCE // nodes**2)) if together else 1

    def _check_size(self, nodes: int) -> None:
        if nodes > self.max_nodes:
            edges = self._partition.table.sum() / self.groups * nodes * (nodes - 1)
            memory = 12 * self.groups * nodes**2 / 2**30  # Measured, at 1,000 nodes.
            raise InputError(
                f"The graph has {nodes:,} nodes. Its {self.groups} hybrids would hold about "
                f"{edges:,.0f} directed edges, and take {memory:,.1f} GiB. To go on, raise "
                f"`max_nodes` (--max-nodes) from {self.max_nodes:,}."
            )

    def _without_masked_edges(
        self, edge_index: Tensor, inputs: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        """Read a mask that PyG's metrics put on the layers as a deletion of edges."""
        layers = [layer for layer in self.model.modules() if getattr(layer, "_explain", None)]
        if not layers or not isinstance(mask := layers[0]._edge_mask, Tensor):
            return edge_index, inputs
        keep = mask == 1
        if mask.shape != edge_index.shape[1:] or not (keep | (mask == 0)).all():
            clear_masks(self.model)
            raise InputError(
                "A soft edge mask was put on the VotingClassifier, but an edge is in a hybrid or "
                "not. Explain it with CertifiedExplainer, and for PyG's metrics first set "
                "`explanation.edge_mask = explanation.chosen_edges.float()`."
            )
        of_edges = [name for name in inputs if is_edge_input(name) and inputs[name] is not None]
        return edge_index[:, keep], inputs | {name: inputs[name][keep] for name in of_edges}


def _table(table: Any, groups: int, padding: float, seed: int) -> np.ndarray:
    if isinstance(table, str):
        check_choice("table", table, Draw)
        return padding_table(groups, padding, draw=table, seed=check_int("seed", seed, least=0))
    given = checked_table(table.tolist() if isinstance(table, Tensor) else table)
    if len(given) != groups:
        raise InputError(f"`table` has {len(given)} rows. Pass `groups={len(given)}` with it.")
    return given


@torch.no_grad()
def predict(passes: Iterable[ForwardPass]) -> Tensor:
    """Run the forward passes, and join their logits."""
    return check_no_nan(torch.cat([forward_pass() for forward_pass in passes]))


def check_no_nan(logits: Tensor) -> Tensor:
    """The logits, unless any is NaN."""
    if logits.isnan().any():
        raise InputError("The model returned NaN for a hybrid. Check its weights, and `x`.")
    return logits


def _refuse_caches(model: Module) -> None:
    for layer in model.modules():
        if vars(layer).get("cached") is True:
            raise InputError(
                f"A {type(layer).__name__} has `cached=True`, and would use one graph's edges for "
                "all hybrids. Build it with `cached=False`."
            )


def share_dtype(x: Tensor) -> torch.dtype:
    """The type of vote shares: that of `x`, but wide enough to tell any two counts apart."""
    return torch.promote_types(x.dtype, torch.float32)


def check_state_version(version: int) -> None:
    """Refuse a state dict from a later release."""
    if version != 1:
        raise InputError(f"This state has version {version}, and only 1 is read. Upgrade xgnncert.")
