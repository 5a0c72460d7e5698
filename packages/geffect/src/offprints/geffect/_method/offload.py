"""Keep copies of the trainable weights in the host's memory, where a GPU has no room for them."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from .layers import blocks_of
from .teacher_forcing import Weights


def to_host(tensor: Tensor) -> Tensor:
    """A copy in the host's memory."""
    return tensor.detach().to("cpu", copy=True)


def copy_of(weights: Weights, *, offload: bool) -> Weights:
    """A copy of weights or of a gradient: on the host, or else where they are."""
    return {name: to_host(w) if offload else w.detach().clone() for name, w in weights.items()}


@contextmanager
def by_block(model: Any, on_host: Weights) -> Generator[Weights]:
    """Weights for `functional_call`, of which a block's are on its device only while it runs."""
    own, blocks = dict(model.named_parameters()), blocks_of(model)
    devices = {id(weight): own[name].device for name, weight in on_host.items()}
    lent: list[tuple[dict, str, Tensor]] = []

    def fetch(block: nn.Module, _: Any) -> None:
        for module in block.modules():
            slots: dict = module._parameters  # Where `functional_call` has put the host's weights.
            for name, weight in slots.items():
                if id(weight) in devices:
                    lent.append((slots, name, weight))
                    slots[name] = weight.to(devices[id(weight)], copy=True)

    def release(*_: Any) -> None:
        while lent:
            slots, name, weight = lent.pop()
            slots[name] = weight

    in_blocks = set(blocks.parameters())
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(fetch))
            hooks.enter_context(block.register_forward_hook(release))
        yield {
            name: weight if own[name] in in_blocks else weight.to(own[name].device, copy=True)
            for name, weight in on_host.items()
        }
