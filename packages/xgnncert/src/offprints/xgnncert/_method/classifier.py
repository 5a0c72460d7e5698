"""The voting classifier."""

import copy
import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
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

from .._adapters.graph import Graph, is_edge_input, split_batch
from .._adapters.hybrids import Hybrids
from .._adapters.model import LogitsModel, frozen_eval
from .._math.partition import Draw, Hash, Partition, checked_table, padding_table
from .ensemble import Ensemble
from .features import check_features
from .isolation import AuditLog
from .limits import MOST_GROUPS, MOST_NODES


@public
class VotingClassifier(Ensemble):
    """A graph classifier that lets `model` predict each hybrid subgraph, and counts the votes.

    The model always votes in eval mode, and is left as it was. A model that lets one hybrid
    influence another gets a `ValueError`. `class_votes` and certificates are also refused for
    features that were computed from the edges, and against the model's own prediction if it was
    not trained on hybrids.

    Args:
        model: Returns logits of shape `(graphs, classes)`, or one logit a graph. It takes `x`,
            `edge_index` and `batch` in any order, or one `Batch`.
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
        trained_on_hybrids: Whether the model has learned from hybrids already. `train_on_hybrids`
            sets it, and the `state_dict` keeps it. Pass it if you train in a loop of your own.
        fixed_features: Vouch that the features of nodes and edges stay the same when edges change,
            even though they look as if computed from the edges.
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
        trained_on_hybrids: bool = False,
        fixed_features: bool = False,
    ) -> None:
        if not isinstance(model, Module):
            raise InputError(f"`model` is a {type(model).__name__}. Give a torch.nn.Module.")
        check_choice("hash", hash, Hash)
        groups = check_int("groups", groups)
        check_limit("groups", groups, MOST_GROUPS)
        padding = check_float("padding", padding, least=0, most=1)
        max_nodes = check_int("max_nodes", max_nodes)
        check_limit("max_nodes", max_nodes, MOST_NODES)
        partition = Partition(_table(table, groups, padding, seed), hash)
        super().__init__(model, partition, batched=batched, max_nodes=max_nodes)
        self.trained_on_hybrids, self.fixed_features = trained_on_hybrids, fixed_features
        self._audits = AuditLog()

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
        votes = torch.stack([counts for _, counts in self._votes(x, edge_index, batch, inputs)])
        return votes.to(share_dtype(x)) / self.groups

    def class_votes(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The number of hybrids that predict each class. The arguments are those of `forward`.

        A row of the result can be given to `label_radius`.
        """
        votes = []
        for graph, counts in self._votes(x, edge_index, batch, inputs):
            self._check_premises(graph, int(counts.argmax()))
            votes.append(counts)
        return torch.stack(votes)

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
        """For `state_dict`: the table, the hash and `trained_on_hybrids`, as versioned JSON."""
        stored = {"trained_on_hybrids": self.trained_on_hybrids, **self._partition.stored()}
        text = json.dumps({"version": 2, **stored})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """For `load_state_dict`: restore them. A model of version 1 counts as trained."""
        stored = json.loads(bytes(state.tolist()))
        check_state_version(stored["version"], newest=2)
        self.trained_on_hybrids = stored.get("trained_on_hybrids", True)
        self._partition = Partition.restore(stored)

    def extra_repr(self) -> str:
        """What `print` shows."""
        return f"groups={self.groups}, hash={self._partition.hash!r}"

    def _votes(
        self, x: Tensor, edge_index: Tensor, batch: Tensor | None, inputs: dict[str, Any]
    ) -> Iterator[tuple[Graph, Tensor]]:
        """Each graph of a call with its votes, if the hybrids are isolated."""
        edge_index, inputs = self._without_masked_edges(edge_index, inputs)
        for graph in split_batch(x, edge_index, batch, inputs):
            counts = self._count_votes(graph)
            self._audits.require_isolation(self, graph)
            yield graph, counts

    def _check_premises(self, graph: Graph, label: int) -> None:
        """Refuse a voted label whose certificate would be void, or not about the user's model."""
        if not self.fixed_features:
            check_features(graph.arrays())
        if self.trained_on_hybrids:
            return
        edge_index, inputs = graph.tensors()
        with frozen_eval(self.model), torch.no_grad():
            own_label = int(LogitsModel(self.model)(graph.x, edge_index, **inputs).argmax())
        if own_label != label:
            raise InputError(
                f"The hybrids vote for class {label}, but the model itself predicts {own_label}, "
                "and it has not been trained on hybrids. Call `train_on_hybrids(classifier, "
                "graphs)` first, or if it has been, pass `trained_on_hybrids=True`."
            )

    @contextmanager
    def _premises_granted(self) -> Generator[None]:
        """For altered copies of a graph that has passed `_check_premises`."""
        before = self.trained_on_hybrids, self.fixed_features
        self.trained_on_hybrids = self.fixed_features = True
        try:
            yield
        finally:
            self.trained_on_hybrids, self.fixed_features = before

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


def share_dtype(x: Tensor) -> torch.dtype:
    """The type of vote shares: that of `x`, but wide enough to tell any two counts apart."""
    return torch.promote_types(x.dtype, torch.float32)


def check_state_version(version: int, *, newest: int) -> None:
    """Refuse a state dict from a later release."""
    if not 1 <= version <= newest:
        raise InputError(
            f"This state has version {version}, and up to {newest} is read. Upgrade xgnncert."
        )
