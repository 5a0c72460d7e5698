"""Which of a model's parameters are hidden matrices, for Muon, and which must not decay."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from inspect import getattr_static
from typing import Any

from torch import nn

from .roles import Entry

_MATRICES = {"query", "key", "value", "qkv", "kv", "linear", "experts"}
_WITH_VALUES = {"value", "qkv", "kv"}
_OUTPUT_LAYER = re.compile(r"(^|[._])(head|classifier|score)\.")


def mark_hidden(
    model: nn.Module, entries: Mapping[str, Entry], *, single_value_block: bool
) -> dict[str, Entry]:
    """Mark the attention and linear layers' matrices, except those that give the model's output."""
    roles = _MATRICES - _WITH_VALUES if single_value_block else _MATRICES
    outputs = _output_layers(model, entries)
    return {
        name: replace(
            entry, hidden=entry.role in roles and min(entry.shape[-2:]) > 1 and name not in outputs
        )
        for name, entry in entries.items()
    }


def no_weight_decay(model: nn.Module) -> set[str]:
    """The parameters that any module's `no_weight_decay()` lists, by name, module or pattern."""
    patterns = [
        f"{path}.{pattern}".lstrip(".")
        for path, module in model.named_modules()
        for pattern in _listed_by(module)
    ]
    named = dict(model.named_parameters(remove_duplicate=False))  # A tied one has several names.
    exempt = {
        parameter
        for name, parameter in named.items()
        if any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)
    }
    return {name for name, parameter in named.items() if parameter in exempt}


def _listed_by(module: nn.Module) -> Iterable[str]:
    # Static, because a wrapper such as PEFT's would answer with its inner model's names.
    if getattr_static(module, "no_weight_decay", None) is None:
        return ()
    listed: Any = module.no_weight_decay
    names = listed() if callable(listed) else listed
    return [names] if isinstance(names, str) else names or ()


def _output_layers(model: nn.Module, entries: Mapping[str, Entry]) -> set[str]:
    """Linear layers named as a head, and the last matrix, unless that is in a stack of layers."""
    names = {name for name in entries if _OUTPUT_LAYER.search(name)}
    stacks = tuple(f"{path}." for path, m in model.named_modules() if isinstance(m, nn.ModuleList))
    last = [name for name, entry in entries.items() if entry.role in _MATRICES][-1:]
    names.update(name for name in last if not name.startswith(stacks))
    return {name for name in names if entries[name].role == "linear"}
