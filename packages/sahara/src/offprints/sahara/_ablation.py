"""The paper's two ablations, as hooks that last for one `with` block."""

import math
from collections.abc import Generator, Iterable
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

from ._anatomy import Anatomy, scaling
from ._names import Head, Mode
from ._self_check import checked_anatomy


@contextmanager
def ablate(
    model: nn.Module, heads: Iterable[Head], *, mode: Mode = "uniform", epsilon: float = 1e-5
) -> Generator[None]:
    r"""Ablate some heads inside a `with` block. No weight is changed, and no hook outlives it.

    A head computes $z = \mathrm{softmax}(q k^\top / \sqrt{d} + \text{mask})\, v$. Start generating
    inside the block: a key-value cache made outside it belongs to the intact model.

    Args:
        model: A Hugging Face decoder, with or without LoRA. It is refused if a short trial shows
            that the hooks would not do what is written here.
        heads: `(layer, head)` pairs, counted from 0. With grouped queries these are query heads.
        mode: "uniform" sets $q \leftarrow \epsilon q$, so that the head returns the running mean of
            its values: the paper's undifferentiated attention. "scale" sets
            $z \leftarrow \epsilon z$, so that it returns nothing: its scaling contribution.
        epsilon: $\epsilon$. At 1 nothing changes.
    """
    check_ablation(mode, epsilon)
    anatomy = checked_anatomy(model)
    with scaling(anatomy, gains_of(anatomy, anatomy.checked(heads), epsilon), mode):
        yield


def check_ablation(mode: Mode, epsilon: float) -> None:
    """Refuse what is no ablation."""
    check_choice("mode", mode, Mode)
    if not (math.isfinite(epsilon) and epsilon >= 0):
        raise InputError(f"`epsilon` is {epsilon}. Give a number from 0 up, such as 1e-5.")


def gains_of(anatomy: Anatomy, heads: Iterable[Head], epsilon: float) -> dict[int, Tensor]:
    """The gains that ablate these heads in every row of a batch."""
    gains: dict[int, Tensor] = {}
    for layer, head in heads:
        ones = torch.ones(1, anatomy.heads_per_layer, dtype=torch.float64)
        gains.setdefault(layer, ones)[0, head] = float(epsilon)
    return gains
