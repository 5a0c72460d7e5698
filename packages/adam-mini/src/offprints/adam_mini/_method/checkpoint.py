"""Load a state dict: Adam-mini's with its dtypes kept, or AdamW's by an exact conversion."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError

from .._math.partition import Partition
from .._math.rounding import scale_of
from .._math.update import variance_dtype
from .options import CODES, MOMENTUM, SCALE, VARIANCE, Options
from .shards import is_distributed, shard_like

Group = dict[str, Any]

# In each parameter group, because distributed checkpoints keep no other key of a state dict.
FORMAT_KEY, FORMAT_VERSION = "adam_mini_format", 2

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
    saved: Mapping[str, Any], groups: Sequence[Group], options: Options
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
        loaded.append(group := _with_our_muon(group, current))
        group[FORMAT_KEY] = FORMAT_VERSION
        members = zip(group["params"], current["params"], group["partitions"], strict=True)
        for position, (key, parameter, text) in enumerate(members):
            if not (moments := saved["state"].get(key)):
                continue
            partition = Partition.from_text(text)
            is_muon = "muon" in group and group["muon"][position]
            shapes = _wanted_shapes(partition, CODES in moments, from_adam, is_muon)
            _check_shapes(f"parameter {position} of group {index}", moments, shapes)
            state[parameter] = {"step": int(moments["step"])}
            state[parameter] |= _restore_momentum(moments, parameter, partition, options)
            if not is_muon:
                variance = moments[VARIANCE]
                variance = _block_means(variance, partition) if from_adam else variance
                state[parameter][VARIANCE] = _per_neuron(variance, parameter)
    return loaded, state


def _block_means(variance: Any, partition: Partition) -> Tensor:
    """AdamW's second moment, averaged over each block: what Adam-mini's would have been."""
    sums = _whole(variance).to(variance_dtype(variance.dtype))
    if partition.summed_axes:
        sums = sums.sum(partition.summed_axes)
    return partition.mean(partition.pool(sums.reshape(1, -1)))[0]


def _with_our_muon(group: Group, current: Group) -> Group:
    """Muon can take over from Adam-mini. It leaves no second moment for the way back."""
    ours = current.get("muon", [False] * len(current["params"]))
    if any(was and not now for was, now in zip(group.get("muon", ours), ours, strict=True)):
        raise InputError(
            "The checkpoint was made with Muon for matrices that this optimiser gives to "
            'Adam-mini. Build it with hidden="muon", and the same plan.'
        )
    kept = {key: value for key, value in group.items() if key != "muon"}
    return kept | {"muon": ours} if "muon" in current else kept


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
        raise InputError(
            "The checkpoint has weight decay, and is from a torch that did not record whether it "
            "was Adam's or AdamW's. If AdamW's, set \"decoupled_weight_decay\" to True in each of "
            "its param_groups."
        )
    kept = {key: value for key, value in group.items() if key not in _ADAM_ONLY}
    ours = {"partitions": current["partitions"], "decays": [True] * len(current["params"])}
    return kept | ours


def _wanted_shapes(
    partition: Partition, is_int8: bool, from_adam: bool, is_muon: bool
) -> dict[str, tuple[int, ...]]:
    shape = partition.shape
    wanted = {CODES: shape, SCALE: (partition.neurons,)} if is_int8 else {MOMENTUM: shape}
    return wanted if is_muon else wanted | {VARIANCE: shape if from_adam else (partition.blocks,)}


def _check_shapes(where: str, moments: Group, wanted: Mapping[str, tuple[int, ...]]) -> None:
    for name, expected in wanted.items():
        found = tuple(moments[name].shape) if name in moments else None
        if found != expected:
            raise InputError(
                f"The checkpoint does not fit {where}: its {name} has the shape {found}, not "
                f"{expected}. Use the model and the order of parameters that made it."
            )


def _restore_momentum(
    moments: Group, parameter: Tensor, partition: Partition, options: Options
) -> dict[str, Tensor]:
    """The first moment as this optimiser keeps it, converted from or to int8 if need be."""
    momentum, scale = moments.get(CODES, moments.get(MOMENTUM)), moments.get(SCALE)
    if not options.is_int8(partition):
        if scale is not None:
            momentum = _whole(momentum)
            momentum = momentum * scale.view(partition.neuron_shape).to(momentum.device)
        return {MOMENTUM: _placed_like(momentum, parameter, options.momentum_dtype)}
    if scale is None:
        momentum = _whole(momentum).to(variance_dtype(parameter.dtype))
        scale = scale_of(momentum.abs().amax(partition.summed_axes, keepdim=True))
        momentum = (momentum / scale).round_()
    codes = _placed_like(momentum, parameter, torch.int8)
    return {CODES: codes, SCALE: _per_neuron(scale, parameter)}


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def _per_neuron(values: Tensor, parameter: Tensor) -> Tensor:
    return values.to(parameter.device, variance_dtype(parameter.dtype)).flatten().contiguous()


def _placed_like(saved: Tensor, parameter: Tensor, dtype: torch.dtype | None) -> Tensor:
    if not is_distributed(parameter):
        saved = _whole(saved)
    elif not is_distributed(saved):
        saved = shard_like(saved, parameter)
    return saved.to(parameter.device, dtype or parameter.dtype)
