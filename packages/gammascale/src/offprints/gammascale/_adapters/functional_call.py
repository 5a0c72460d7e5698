"""Call a module with other tensors in the place of its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.jit import ScriptModule


class FunctionalCall:
    """Torch's `functional_call`, made safe for a layer that is registered under two names.

    Left to tie weights itself, torch swaps such a layer twice, and leaves the substitutes in it.

    Args:
        module: What is called.
        for_backward: Keep the substituted tensors in place for layers with gradient
            checkpointing, which run again in the backward pass.
    """

    def __init__(self, module: nn.Module, *, for_backward: bool = False) -> None:
        first_names = {
            tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        self._module, self._sources = _CallShallowCopy(module) if for_backward else module, {}
        for prefix, layer in self._module.named_modules():
            for members in (layer.named_parameters, layer.named_buffers):
                for name, tensor in members(prefix, recurse=False, remove_duplicate=False):
                    self._sources[name] = first_names[tensor]

    def __call__(self, tensors: Mapping[str, Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        """`tensors` are named as in `named_parameters()` and `named_buffers()`."""
        placed = {
            name: tensors[source] for name, source in self._sources.items() if source in tensors
        }
        return functional_call(self._module, placed, args, kwargs, tie_weights=False)


class _CallShallowCopy(nn.Module):
    """Calls a copy of the module, which keeps its tensors after `functional_call` has returned."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _shallow_copy(self.module)(*args, **kwargs)


def _shallow_copy(layer: Any) -> Any:
    """A tree of new modules that hold the tensors which are in `layer` now."""
    if layer is None or isinstance(layer, ScriptModule):
        return layer
    copy = object.__new__(type(layer))
    vars(copy).update(
        vars(layer),
        _parameters=dict(layer._parameters),
        _buffers=dict(layer._buffers),
        _modules={name: _shallow_copy(child) for name, child in layer._modules.items()},
    )
    return copy
