"""A model's plan: how each of its parameters is cut into blocks."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .attention import attention_entries
from .marks import mark_hidden
from .overrides import Rule, apply_overrides
from .roles import Entry, entry_by_owner

FLATTENED_ADVICE = (
    "Adam-mini needs each parameter in its own shape, which FSDP1 and DeepSpeed's ZeRO flatten. "
    "Use FSDP2 (fully_shard, or fsdp_version: 2) or DDP."
)


@public
class Plan(Mapping[str, Entry]):
    """A mapping from each name in `named_parameters()` to its `Entry`. Print it for a table."""

    def __init__(self, model: nn.Module, entries: Mapping[str, Entry]) -> None:
        self._model, self._entries = model, dict(entries)

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        rows = [("parameter", "role", "blocks", "rule")]
        for name, entry, _ in group_by_pattern(self):
            rule = entry.rule + (" (guessed)" if entry.guessed else "")
            rows.append((name, entry.role, str(entry.blocks), rule))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        return "\n".join(
            f"{name:{widths[0]}}  {role:{widths[1]}}  {blocks:>{widths[2]}}  {rule}"
            for name, role, blocks, rule in rows
        )

    def _applied_to(self, model: nn.Module) -> "Plan":
        """This plan, for its own model, a part of it, or a model with the same names and shapes."""
        known = self._by_parameter()
        if all(parameter in known for parameter in model.parameters()):
            return self
        for name, parameter in model.named_parameters():
            if name not in self or self[name].shape != parameter.shape:
                raise InputError(
                    f"The plan is of another model: it has no {name} of shape "
                    f"{tuple(parameter.shape)}. Make it with plan(model)."
                )
        return Plan(model, self)

    def _by_parameter(self) -> dict[Tensor, Entry]:
        """Each parameter's entry. Not cached, as sharding or moving a model replaces parameters."""
        named = self._model.named_parameters()
        return {parameter: self[name] for name, parameter in named if name in self}


def plan(
    model: nn.Module,
    *,
    single_value_block: bool = False,
    overrides: Mapping[str, Rule] | None = None,
) -> Plan:
    """Find the blocks of each parameter, from the modules' types, attributes and configuration.

    Queries and keys get one block for each head; embeddings, values and other layers one for each
    output; biases one for each entry; and other vectors one each. A warning names any trainable
    parameter whose blocks were guessed.

    Args:
        model: Any module, on any device. The meta device will do.
        single_value_block: Give each layer's values one block, which the paper's authors advise
            for runs of under 10,000 to 20,000 steps.
        overrides: From a role, or a pattern for names such as `"*.lora_B.*"`, to a rule. A rule is
            `"entry"`, `"row"`, `"column"`, `"tensor"`, the number of outputs in a block, or a list
            of `(outputs, outputs in a block)` that repeats. A later key wins.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan takes a torch.nn.Module, not a {type(model).__name__}.")
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if is_lazy(parameter):
            raise InputError(f"{name} has no shape yet. Run the model once before planning it.")
        if is_flattened(parameter):
            raise InputError(f"{name} has been flattened. {FLATTENED_ADVICE}")

    found: dict[Tensor, Entry] = {}
    _visit(model, "", None, found, single_value_block)
    entries = {name: found[parameter] for name, parameter in parameters.items()}
    entries = mark_hidden(model, entries, single_value_block=single_value_block)
    entries = apply_overrides(entries, overrides or {})
    trained = {name: entry for name, entry in entries.items() if parameters[name].requires_grad}
    if single_value_block and not any(e.role in ("value", "qkv", "kv") for e in trained.values()):
        raise InputError(
            "single_value_block is set, but the model trains no attention values. For an adapter "
            'on them, use an override such as {"*v_proj.lora_*": "tensor"}.'
        )
    _warn_of_guesses(trained)
    return Plan(model, entries)


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 or ZeRO-3 has flattened a parameter."""
    return not vars(parameter).keys().isdisjoint(("_fsdp_flattened", "_is_flat_param", "ds_id"))


def group_by_pattern(entries: Mapping[str, Entry]) -> list[tuple[str, Entry, list[str]]]:
    """Gather equal entries whose names differ only in numbers, as (pattern, entry, names)."""
    gathered = defaultdict(list)
    for name, entry in entries.items():
        gathered[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), entry].append(name)
    return [
        (pattern if len(names) > 1 else names[0], entry, names)
        for (pattern, entry), names in gathered.items()
    ]


def _visit(
    module: nn.Module, path: str, config: Any, found: dict[Tensor, Entry], single_value_block: bool
) -> None:
    """Add the entries of a module's parameters to `found`, and then those of its children."""
    config = vars(module).get("config", config)
    direct = [
        (parameter, entry_by_owner(module, path + name, parameter))
        for name, parameter in module.named_parameters(recurse=False)
    ]
    for parameter, entry in attention_entries(
        module, config, single_value_block=single_value_block
    ):
        found.setdefault(parameter, entry)
    for parameter, entry in direct:
        # A tied parameter follows its first owner, unless that one could not tell what it is.
        earlier = found.setdefault(parameter, entry)
        if earlier.guessed and earlier.role == "other":
            found[parameter] = entry
    for name, child in module.named_children():
        _visit(child, f"{path}{name}.", config, found, single_value_block)


def _warn_of_guesses(entries: Mapping[str, Entry]) -> None:
    guesses = [
        f"{name} ({entry.rule})" for name, entry, _ in group_by_pattern(entries) if entry.guessed
    ]
    if guesses:
        more = f", and {len(guesses) - 3} more" if len(guesses) > 3 else ""
        warnings.warn(
            f"Adam-mini guessed the blocks of {', '.join(guesses[:3])}{more}. Print the plan to "
            "see all, and give overrides to confirm or change them.",
            stacklevel=3,
        )
