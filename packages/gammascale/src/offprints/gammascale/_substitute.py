"""Call a module with other tensors in the place of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call


class Substitute:
    """Torch's `functional_call`, made safe for a layer that is registered under two names.

    Left to tie weights itself, torch swaps such a layer twice, and leaves the substitutes in it.
    """

    def __init__(self, module: nn.Module) -> None:
        first = {own: name for name, own in (*module.named_parameters(), *module.named_buffers())}
        self._module, self._sources = module, {}
        for prefix, layer in module.named_modules():
            for members in (layer.named_parameters, layer.named_buffers):
                for name, own in members(prefix, recurse=False, remove_duplicate=False):
                    self._sources[name] = first[own]

    def __call__(self, tensors: Mapping[str, Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        """`tensors` are named as in `named_parameters()` and `named_buffers()`."""
        placed = {name: tensors[own] for name, own in self._sources.items() if own in tensors}
        return functional_call(self._module, placed, args, kwargs, tie_weights=False)
