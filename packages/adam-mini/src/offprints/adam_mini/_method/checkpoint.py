"""Load a state dict: Adam-mini's with its dtypes kept, or AdamW's by an exact conversion."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .._math.partition import Partition
from .._math.update import variance_dtype
from .shards import is_distributed, shard_like

Group = dict[str, Any]

# In each parameter group, because distributed checkpoints keep no other key of a state dict.
FORMAT_KEY, FORMAT_VERSION = "adam_mini_format", 1

_ADAM_ONLY = {
    "amsgrad",
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}


def read_state(
    saved: Mapping[str, Any], groups: Sequence[Group], momentum_dtype: torch.dtype | None
) -> tuple[list[Group], dict[Tensor, dict[str, Any]]]:
    """Check a state dict against the optimiser's groups, and return its groups and its state."""
    if not {"state", "param_groups"} <= saved.keys():
        raise InputError("The checkpoint is no optimiser's state dict. Give its state_dict().")
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    wanted = [len(group["params"]) for group in groups]
    if sizes != wanted:
        raise InputError(
            f"The checkpoint has groups of {sizes} parameters, and this optimiser of {wanted}. "
            "Build it with the same groups: AdamMini(groups, plan=plan(model))."
        )
    loaded, state = [], {}
    for index, (group, current) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        from_adam = FORMAT_KEY not in group
        group = _convert_adam_group(group, current) if from_adam else _check_group(group, current)
        loaded.append(group)
        members = zip(group["params"], current["params"], group["partitions"], strict=True)
        for position, (key, parameter, text) in enumerate(members):
            if moments := saved["state"].get(key):
                where = f"parameter {position} of group {index}"
                partition = Partition.from_text(text)
                _check_shapes(where, moments, parameter, partition, from_adam)
                variance = moments["exp_avg_sq"]
                if from_adam:
                    variance = block_means(variance, partition)
                variance = variance.to(parameter.device, variance_dtype(parameter.dtype))
                state[parameter] = {
                    "step": int(moments["step"]),
                    "exp_avg": _restore_momentum(moments["exp_avg"], parameter, momentum_dtype),
                    "exp_avg_sq": variance.contiguous(),
                }
    return loaded, state


def block_means(variance: Any, partition: Partition) -> Tensor:
    """AdamW's second moment, averaged over each block: what Adam-mini's would have been."""
    if is_distributed(variance):
        variance = variance.full_tensor()
    sums = variance.to(variance_dtype(variance.dtype))
    if partition.summed_axes:
        sums = sums.sum(partition.summed_axes)
    return partition.mean(partition.pool(sums))


def _check_group(group: Group, current: Group) -> Group:
    """Refuse a saved group of another model or a later release, and warn if its blocks differ."""
    if group[FORMAT_KEY] > FORMAT_VERSION:
        raise InputError(
            f"The checkpoint's format has version {group[FORMAT_KEY]}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade offprints-adam-mini."
        )
    group = {"partitions": [], "decays": [], **group}  # Some checkpointers drop an empty list.
    pairs = list(zip(group["partitions"], current["partitions"], strict=True))
    for position, pair in enumerate(pairs):
        theirs, ours = (Partition.from_text(text).shape for text in pair)
        if theirs != ours:
            raise InputError(
                f"The checkpoint is of another model: parameter {position} of a group has the "
                f"shape {theirs} there, and {ours} here."
            )
    if changed := sum(theirs != ours for theirs, ours in pairs):
        warnings.warn(
            f"The checkpoint cuts {changed} parameters into other blocks than this optimiser's "
            "plan. Its blocks are kept, since its second moments belong to them.",
            stacklevel=2,
        )
    return group


def _convert_adam_group(group: Group, current: Group) -> Group:
    """Add our partitions to a group of torch's Adam or AdamW, in which all parameters decay."""
    if "amsgrad" not in group:
        raise InputError(
            "The checkpoint is neither of this Adam-mini, nor of torch's Adam or AdamW."
        )
    coupled = group["weight_decay"] and not group.get("decoupled_weight_decay", True)
    features = {"amsgrad": group["amsgrad"], "maximize": group.get("maximize"), "L2 decay": coupled}
    for feature, used in features.items():
        if used:
            raise InputError(f"The checkpoint was made with {feature}, which Adam-mini lacks.")
    if group["weight_decay"] and "decoupled_weight_decay" not in group:
        warnings.warn(
            "The checkpoint is from an old torch, which did not record whether it was Adam's or "
            "AdamW's. Its weight decay is taken for AdamW's.",
            stacklevel=2,
        )
    kept = {key: value for key, value in group.items() if key not in _ADAM_ONLY}
    ours = {"partitions": current["partitions"], "decays": [True] * len(current["params"])}
    return {**kept, **ours, FORMAT_KEY: FORMAT_VERSION}


def _check_shapes(
    where: str, moments: Group, parameter: Tensor, partition: Partition, from_adam: bool
) -> None:
    shape = tuple(parameter.shape)
    wanted = {"exp_avg": shape, "exp_avg_sq": shape if from_adam else (partition.blocks,)}
    for name, expected in wanted.items():
        found = tuple(moments[name].shape) if name in moments else None
        if found != expected:
            raise InputError(
                f"The checkpoint does not fit {where}: its {name} has the shape {found}, not "
                f"{expected}. Use the model and the order of parameters that made it."
            )


def _restore_momentum(saved: Any, parameter: Tensor, dtype: torch.dtype | None) -> Tensor:
    if is_distributed(parameter) and not is_distributed(saved):
        saved = shard_like(saved, parameter)
    elif is_distributed(saved) and not is_distributed(parameter):
        saved = saved.full_tensor()
    return saved.to(parameter.device, dtype or parameter.dtype)
