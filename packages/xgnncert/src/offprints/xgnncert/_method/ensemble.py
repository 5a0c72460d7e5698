"""Run a model on all hybrids of a graph. Nothing is checked here that a certificate rests on."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from offprints.shared.errors import InputError

from .._adapters.dense import ForwardPass
from .._adapters.graph import Graph
from .._adapters.hybrids import Hybrids
from .._adapters.model import LogitsModel, ends_in_sigmoid, frozen_eval
from .._math.partition import Partition

_ENTRIES_AT_ONCE = 2**18  # Adjacency entries in one pass. More only takes more memory.


class Ensemble(Module):
    """A model and the partition that makes its hybrids. `VotingClassifier` has the arguments."""

    def __init__(
        self, model: Module, partition: Partition, *, batched: bool, max_nodes: int
    ) -> None:
        super().__init__()
        self.model, self._partition = model, partition
        self.batched, self.max_nodes = batched, max_nodes

    @property
    def groups(self) -> int:
        """The number of hybrids."""
        return self._partition.groups

    def _count_votes(self, graph: Graph) -> Tensor:
        """The number of hybrids that predict each class."""
        with frozen_eval(self.model):
            logits = self._checked(predict(self._forward_passes(graph)), graph)
        return logits.argmax(dim=1).bincount(minlength=logits.size(1))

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
