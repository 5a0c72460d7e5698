"""Match a graph's tensors to the parameters of a user's `forward`, in whatever order they are."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch

from offprints.shared.errors import InputError


@dataclass(frozen=True)
class Signature:
    """The parameters of a model's `forward`.

    Attributes:
        names: All but `*args` and `**kwargs`.
        positional: Those that may be given by position.
        required: Those without a default.
        batch_name: The one for the graph of each node, if any.
    """

    names: list[str]
    positional: list[str]
    required: list[str]
    batch_name: str | None

    @staticmethod
    def of(model: Module) -> "Signature":
        """Read a model's signature."""
        forward = model.forward
        return _read(getattr(forward, "__func__", forward), is_method=inspect.ismethod(forward))

    @property
    def takes_data(self) -> bool:
        """Whether the model takes one `Data`, in place of tensors."""
        return len(self.required) == 1 and "edge_index" not in self.names

    def arguments(
        self, x: Tensor, edge_index: Tensor, batch: Tensor, inputs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of a call. Under other names, the features come before the edges.

        But of two such names, one that speaks of edges, such as `edges` or `adj`, gets them.
        """
        if self.takes_data:
            return [Batch(x=x, edge_index=edge_index, batch=batch, **inputs)], {}
        given = inputs | ({self.batch_name: batch} if self.batch_name else {})
        others = [name for name in self.names if name not in (*given, "x", "edge_index")]
        if not {"x", "edge_index"} & {*self.names}:
            others = sorted(others[:2], key=lambda name: name.startswith(("edge", "adj")))
        free = iter(others)
        unnamed = []  # For `*args`.
        for usual, value in (("x", x), ("edge_index", edge_index)):
            if name := usual if usual in self.names else next(free, None):
                given[name] = value
            else:
                unnamed.append(value)
        if missing := [name for name in self.required if name not in given]:
            raise InputError(
                f"The model needs `{missing[0]}`. Pass it as an input, or if it is the graph "
                "of each node, give it a name that starts with `batch`."
            )
        leading = [given.pop(name) for name in takewhile(given.__contains__, self.positional)]
        return leading + unnamed, given


@lru_cache(maxsize=64)
def _read(forward: Callable[..., Any], *, is_method: bool) -> Signature:
    parameters = list(inspect.signature(forward).parameters.values())[int(is_method) :]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    batch_names = [p.name for p in named if p.name.startswith("batch") and p.name != "batch_size"]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return Signature(
        names=[p.name for p in named],
        positional=[p.name for p in named if p.kind is not p.KEYWORD_ONLY],
        required=[p.name for p in named if p.default is p.empty],
        batch_name=next(iter(batch_names), "batch" if takes_any else None),
    )
