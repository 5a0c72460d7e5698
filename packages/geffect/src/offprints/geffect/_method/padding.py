"""Skip padded positions in linear layers. They are often a quarter of a small batch."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_MIN_PADDING_SHARE = 0.08  # Below this share of padding, the copying costs more than it saves.


@contextmanager
def skipping_padding(layers: Sequence[nn.Module], lengths: Sequence[int]) -> Generator[None]:
    """Run the layers on the unpadded positions only, and fill their other outputs with zeros.

    In a causal model with padding on the right, no real position reads those zeros. Forward hooks
    that are already there see the outputs before they are padded again.
    """
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    indices, gathered = real.flatten().nonzero()[:, 0], set()

    def gather(layer: nn.Module, arguments: Any) -> Tensor | None:
        if len(arguments) != 1 or arguments[0].shape[:-1] != real.shape:
            return None
        gathered.add(layer)
        return arguments[0].flatten(0, 1).index_select(0, indices.to(arguments[0].device))

    def scatter(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        if layer not in gathered:
            return output
        gathered.remove(layer)
        whole = output.new_zeros(real.numel(), output.shape[-1])
        return whole.index_copy_(0, indices.to(output.device), output).unflatten(0, real.shape)

    with ExitStack() as stack:
        if len(indices) < (1 - _MIN_PADDING_SHARE) * real.numel():
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(gather))
                stack.enter_context(layer.register_forward_hook(scatter))
        yield
