"""Show further keywords in the signature of one model's `forward`.

`torch.export` matches a call to that signature before any hook has run. As with torch's own
parametrizations, the model gets a subclass of its class.
"""

import inspect
from functools import cache, wraps
from typing import Any

from torch import nn


def declare_keywords(model: nn.Module, names: tuple[str, ...]) -> None:
    """Add optional keywords to the signature. A pre-hook must take them out of each call."""
    parameters = inspect.signature(type(model).forward).parameters.values()
    if names and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        model.__class__ = _subclass(type(model), names)


@cache
def _subclass(base: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    @wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> tuple:
        return _empty_instance, (base, names), self.__getstate__()

    signature, kind = inspect.signature(base.forward), inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(name, kind, default=None) for name in names]
    parameters = [*signature.parameters.values(), *added]
    vars(forward)["__signature__"] = signature.replace(parameters=parameters)
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


def _empty_instance(base: type[nn.Module], names: tuple[str, ...]) -> nn.Module:
    """For pickles and copies, which cannot find the subclass by its name."""
    return object.__new__(_subclass(base, names))
