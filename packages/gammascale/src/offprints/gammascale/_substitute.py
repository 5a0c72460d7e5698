"""Call a module with other tensors in the place of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.jit import ScriptModule


class Substitute:
    """Torch's `functional_call`, made safe for a layer that is registered under two names.

    Left to tie weights itself, torch swaps such a layer twice, and leaves the substitutes in it.

    Args:
        module: What is called.
        lasting: Let a checkpointed layer, which runs again in the backward pass, find the
            substitutes then too.
    """

    def __init__(self, module: nn.Module, *, lasting: bool = False) -> None:
        first = {own: name for name, own in (*module.named_parameters(), *module.named_buffers())}
        self._module, self._sources = _ThroughSnapshot(module) if lasting else module, {}
        for prefix, layer in self._module.named_modules():
            for members in (layer.named_parameters, layer.named_buffers):
                for name, own in members(prefix, recurse=False, remove_duplicate=False):
                    self._sources[name] = first[own]

    def __call__(self, tensors: Mapping[str, Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        """`tensors` are named as in `named_parameters()` and `named_buffers()`."""
        placed = {name: tensors[own] for name, own in self._sources.items() if own in tensors}
        return functional_call(self._module, placed, args, kwargs, tie_weights=False)


class _ThroughSnapshot(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _snapshot(self.module)(*args, **kwargs)


def _snapshot(layer: Any) -> Any:
    """A tree of new modules that hold the tensors which are in `layer` now."""
    if layer is None or isinstance(layer, ScriptModule):
        return layer
    copy = object.__new__(type(layer))
    vars(copy).update(
        vars(layer),
        _parameters=dict(layer._parameters),
        _buffers=dict(layer._buffers),
        _modules={name: _snapshot(child) for name, child in layer._modules.items()},
    )
    return copy
