"""The paper's two ablations, as hooks that last for one `with` block."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from offprints.shared.validate import check_choice, check_float

from .._math.types import Head, Mode
from .heads import Architecture, scale_heads
from .self_check import checked_architecture


@contextmanager
def ablate(
    model: nn.Module, heads: Iterable[Head], *, mode: Mode = "uniform", epsilon: float = 1e-5
) -> Generator[None]:
    r"""Ablate some heads inside a `with` block. No weight is changed, and no hook outlives it.

    A head computes $z = \mathrm{softmax}(q k^\top / \sqrt{d} + \text{mask})\, v$. Start generating
    inside the block: a KV cache made outside it belongs to the intact model.

    Args:
        model: A Hugging Face decoder, with or without LoRA. It is refused if a short trial shows
            that the hooks would not do what is written here.
        heads: `(layer, head)` pairs, counted from 0. With grouped queries these are query heads.
        mode: "uniform" sets $q \leftarrow \epsilon q$, so that the head returns the running mean of
            its values: the paper's undifferentiated attention. "scale" sets
            $z \leftarrow \epsilon z$, so that it returns nothing: its scaling contribution. An
            attention sink or an output gate stays in place, and scales that mean.
        epsilon: $\epsilon$. At 1 nothing changes.
    """
    check_ablation(mode, epsilon)
    architecture = checked_architecture(model)
    with scale_heads(
        architecture, ablation_gains(architecture, architecture.check_heads(heads), epsilon), mode
    ):
        yield


def check_ablation(mode: Mode, epsilon: float) -> None:
    """Refuse an unknown mode, or an `epsilon` that is negative or not finite."""
    check_choice("mode", mode, Mode)
    check_float("epsilon", epsilon, least=0)


def ablation_gains(
    architecture: Architecture, heads: Iterable[Head], epsilon: float
) -> dict[int, Tensor]:
    """For `scale_heads`: by layer, a row of ones with `epsilon` at the ablated heads."""
    gains: dict[int, Tensor] = {}
    for layer, head in heads:
        ones = torch.ones(1, architecture.heads_per_layer, dtype=torch.float64)
        gains.setdefault(layer, ones)[0, head] = float(epsilon)
    return gains
