"""Many single-head ablations in one forward pass.

Below its layer an ablation changes nothing. So a pass starts as one row, the trunk, and at each
layer copies of the trunk join the batch, one for each head to ablate there. The next pass starts
where this one's trunk ended, and skips the blocks before. It is still the model's own `forward`
that runs, with its own masks, rotations and final layers.
"""

import logging
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._ablation import gains_of
from ._anatomy import Anatomy, replace_input, scaling
from ._names import Head, Mode
from ._reading import Reading, read
from ._self_check import MISFITS, agree
from ._tree import Tree

logger = logging.getLogger(__name__)


class Forks:
    """One tree's readings with `group` ablated and, in turn, each further head.

    The heads must come in order of their layers, also from call to call.
    """

    def __init__(
        self,
        model: nn.Module,
        anatomy: Anatomy,
        tree: Tree,
        *,
        group: Sequence[Head],
        mode: Mode,
        epsilon: float,
    ) -> None:
        self._model, self._anatomy, self._tree = model, anatomy, tree
        self._group, self._mode, self._epsilon = group, mode, epsilon
        self._start = 0
        self._trunk: Tensor | None = None  # What enters the block `_start`.
        self._stand_in: Any = None  # Something of the form that a block returns.

    def together(self, heads: Sequence[Head]) -> Reading:
        """A reading for each head, from one pass."""
        blocks, last = self._anatomy.blocks, heads[-1][0]
        with ExitStack() as hooks:
            for block in blocks[: self._start]:
                hooks.enter_context(_skipping(block, self._stand_in))
            if (trunk := self._trunk) is not None:
                hooks.enter_context(replace_input(blocks[self._start], lambda _: trunk))
            else:
                hooks.enter_context(blocks[0].register_forward_hook(self._keep_stand_in))
            for layer, count in Counter(layer for layer, _ in heads).items():
                fork = partial(self._fork, count=count, is_last=layer == last)
                hooks.enter_context(replace_input(blocks[layer], fork))
            hooks.enter_context(scaling(self._anatomy, self._gains(heads), self._mode))
            reading = read(self._model, self._anatomy, self._tree)
        self._start = last
        return reading

    def one_by_one(self, heads: Sequence[Head]) -> Reading:
        """The same, from a whole pass for each head."""
        readings = []
        for head in heads:
            gains = gains_of(self._anatomy, [*self._group, head], self._epsilon)
            with scaling(self._anatomy, gains, self._mode):
                readings.append(read(self._model, self._anatomy, self._tree))
        return Reading(*map(torch.cat, zip(*readings, strict=True)))

    def _fork(self, hidden: Tensor, *, count: int, is_last: bool) -> Tensor:
        """The trunk is the batch's last row, until the last fork takes it over."""
        if is_last:
            self._trunk = hidden[-1:].clone()
        return torch.cat([hidden, *[hidden[-1:]] * (count - is_last)])

    def _gains(self, heads: Sequence[Head]) -> dict[int, Tensor]:
        gains = gains_of(self._anatomy, self._group, self._epsilon)
        ones = torch.ones(1, self._anatomy.heads_per_layer, dtype=torch.float64)
        for layer in {layer for layer, _ in heads}:
            rows = sum(own <= layer for own, _ in heads) + (layer < heads[-1][0])
            gains[layer] = gains.get(layer, ones).repeat(rows, 1)
        for row, (layer, head) in enumerate(heads):
            gains[layer][row, head] = self._epsilon
        return gains

    def _keep_stand_in(self, _: nn.Module, __: tuple, output: Any) -> None:
        if isinstance(output, Tensor):
            self._stand_in = output[-1:].clone()
        else:
            self._stand_in = (output[0][-1:].clone(), *[None] * (len(output) - 1))


def can_fork(model: nn.Module, anatomy: Anatomy, tree: Tree) -> bool:
    """Whether forks give what whole passes do. Blocks that hand on more than one state may not."""
    tree = Tree.of(0, tree.tokens[-4:])
    layers = list(anatomy.sites)
    first, later = (layers[0], 0), (layers[len(layers) // 2], anatomy.heads_per_layer - 1)
    forks = Forks(model, anatomy, tree, group=(), mode="scale", epsilon=0.0)
    expected = forks.one_by_one([later]).hidden[0]
    try:
        found = forks.together([first, later]).hidden[1], forks.together([later]).hidden[0]
        if all(agree(each, expected) for each in found):
            return True
    except torch.OutOfMemoryError:
        raise
    except MISFITS:
        pass
    logger.warning("this model needs a whole pass for each head, so the scan is slower.")
    return False


@contextmanager
def _skipping(block: nn.Module, output: Any) -> Generator[None]:
    attributes = vars(block)
    own = attributes.get("forward")  # Accelerate sets one, to move tensors between devices.
    attributes["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        del attributes["forward"]
        if own is not None:
            attributes["forward"] = own
