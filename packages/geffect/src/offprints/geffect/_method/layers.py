"""Which layer each weight belongs to, and which of the paper's groups each layer."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from offprints.shared.lm import text_decoder

from .teacher_forcing import trainable


def blocks_of(model: Any) -> nn.ModuleList:
    """The transformer's blocks: the list of modules that holds the most weights."""
    lists = [part for part in text_decoder(model).modules() if isinstance(part, nn.ModuleList)]
    return max(
        lists, key=lambda part: sum(w.numel() for w in part.parameters()), default=nn.ModuleList()
    )


@dataclass(frozen=True)
class Layout:
    """The layers of a model that have trainable weights.

    Attributes:
        names: From the input to the output: "embed", "block 0" and on, "final" (the last norm) and
            "lm". Tied embeddings are one weight, and the one layer "embed+lm".
        groups: The group of each. The blocks fall into "shallow", "middle" and "deep" thirds.
        index: For each trainable weight's name, its layer's place in `names`.
    """

    names: tuple[str, ...]
    groups: tuple[str, ...]
    index: dict[str, int]

    @classmethod
    def of(cls, model: Any) -> Self:
        blocks = blocks_of(model)
        depths = {w: depth for depth, block in enumerate(blocks) for w in block.parameters()}
        inputs, outputs = (
            set(module.parameters()) if module is not None else set()
            for module in (model.get_input_embeddings(), model.get_output_embeddings())
        )

        def position_of(name: str, weight: nn.Parameter) -> tuple[int, str, str]:
            if (depth := depths.get(weight)) is not None:
                third = ("shallow", "middle", "deep")[3 * depth // len(blocks)]
                return depth, f"block {depth}", third
            if weight in outputs:
                layer = "embed+lm" if weight in inputs else "lm"
                return len(blocks) + 1, layer, layer
            if weight in inputs or any(part in name for part in ("emb", "wpe", "project_in")):
                return -1, "embed", "embed"
            return len(blocks), "final", "deep"

        positions = {name: position_of(name, weight) for name, weight in trainable(model).items()}
        order = sorted(set(positions.values()))
        return cls(
            names=tuple(layer for _, layer, _ in order),
            groups=tuple(group for _, _, group in order),
            index={name: order.index(position) for name, position in positions.items()},
        )
