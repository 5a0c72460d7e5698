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

from .._math.types import Head, Mode
from .ablation import ablation_gains
from .forward import LastToken, run_row
from .heads import Architecture, replace_input, scale_heads
from .packing import PackedRow
from .self_check import MISFITS, agree

logger = logging.getLogger(__name__)


class BatchedAblation:
    """One row's outputs with `group` ablated and, in turn, each further head.

    The heads must come in order of their layers, also from call to call.
    """

    def __init__(
        self,
        model: nn.Module,
        architecture: Architecture,
        row: PackedRow,
        *,
        group: Sequence[Head],
        mode: Mode,
        epsilon: float,
    ) -> None:
        self._model, self._architecture, self._row = model, architecture, row
        self._group, self._mode, self._epsilon = group, mode, epsilon
        self._start = 0
        self._trunk: Tensor | None = None  # The trunk's hidden states at the block `_start`.
        self._skipped_output: Any = None  # What a skipped block returns. Only its form matters.

    def together(self, heads: Sequence[Head]) -> LastToken:
        """The outputs with each of the heads ablated, from one forward pass."""
        blocks, last = self._architecture.blocks, heads[-1][0]
        with ExitStack() as hooks:
            for block in blocks[: self._start]:
                hooks.enter_context(_skipping(block, self._skipped_output))
            if (trunk := self._trunk) is not None:
                hooks.enter_context(replace_input(blocks[self._start], lambda _: trunk))
            else:
                hooks.enter_context(blocks[0].register_forward_hook(self._keep_skipped_output))
            for layer, count in Counter(layer for layer, _ in heads).items():
                fork = partial(self._fork, count=count, is_last=layer == last)
                hooks.enter_context(replace_input(blocks[layer], fork))
            hooks.enter_context(scale_heads(self._architecture, self._gains(heads), self._mode))
            outputs = run_row(self._model, self._architecture, self._row, copies=len(heads))
        self._start = last
        return outputs

    def one_by_one(self, heads: Sequence[Head]) -> LastToken:
        """What `together` gives, from a whole forward pass for each head."""
        outputs = []
        for head in heads:
            gains = ablation_gains(self._architecture, [*self._group, head], self._epsilon)
            with scale_heads(self._architecture, gains, self._mode):
                outputs.append(run_row(self._model, self._architecture, self._row))
        return LastToken(*map(torch.cat, zip(*outputs, strict=True)))

    def _fork(self, hidden: Tensor, *, count: int, is_last: bool) -> Tensor:
        """Add a copy of the trunk, the batch's last row, for each of `count` heads.

        In the last layer that forks, the trunk itself serves one head, and is saved for the next
        pass.
        """
        if is_last:
            self._trunk = hidden[-1:].clone()
        copies = count - 1 if is_last else count
        return torch.cat([hidden, hidden[-1:].expand(copies, *hidden.shape[1:])])

    def _gains(self, heads: Sequence[Head]) -> dict[int, Tensor]:
        """For `scale_heads`: each row of the batch ablates the group and one of the heads."""
        gains = ablation_gains(self._architecture, self._group, self._epsilon)
        ones = torch.ones(1, self._architecture.heads_per_layer, dtype=torch.float64)
        for layer in {layer for layer, _ in heads}:
            rows = sum(head_layer <= layer for head_layer, _ in heads)
            if layer < heads[-1][0]:
                rows += 1  # The trunk is still in the batch.
            gains[layer] = gains.get(layer, ones).repeat(rows, 1)
        for row, (layer, head) in enumerate(heads):
            gains[layer][row, head] = self._epsilon
        return gains

    def _keep_skipped_output(self, _: nn.Module, __: tuple, output: Any) -> None:
        if isinstance(output, Tensor):
            self._skipped_output = output[-1:].clone()
        else:
            self._skipped_output = (output[0][-1:].clone(), *[None] * (len(output) - 1))


def can_batch_ablations(model: nn.Module, architecture: Architecture, row: PackedRow) -> bool:
    """Whether `together` equals whole passes. It may not if blocks pass on more than one state."""
    row = PackedRow.single(0, row.tree.tokens[-4:])
    layers = list(architecture.attention)
    first, later = (layers[0], 0), (layers[len(layers) // 2], architecture.heads_per_layer - 1)
    batched = BatchedAblation(model, architecture, row, group=(), mode="scale", epsilon=0.0)
    expected = batched.one_by_one([later]).hidden[0]
    try:
        found = batched.together([first, later]).hidden[1], batched.together([later]).hidden[0]
        if all(agree(hidden, expected) for hidden in found):
            return True
    except torch.OutOfMemoryError:
        raise
    except MISFITS:
        pass
    logger.warning("this model needs a whole pass for each head, so the scan is slower.")
    return False


@contextmanager
def _skipping(block: nn.Module, output: Any) -> Generator[None]:
    """Let a block return `output` without computing anything."""
    attributes = vars(block)
    wrapped_forward = attributes.get(
        "forward"
    )  # Accelerate sets one, to move tensors between devices.
    attributes["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        del attributes["forward"]
        if wrapped_forward is not None:
            attributes["forward"] = wrapped_forward
