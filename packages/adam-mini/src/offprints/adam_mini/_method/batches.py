"""Gather a group's parameters into batches, and refuse those that cannot be stepped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError

from .._math.muon import update_scale
from .._math.partition import Partition
from .._math.rounding import noise_offset
from .._math.update import Batch, StepScalars
from .checkpoint import Group
from .options import CODES, MOMENTUM, SCALE, VARIANCE, Options
from .plan import FLATTENED_ADVICE, is_flattened
from .shards import is_distributed

State = dict[str, Any]

_GOLDEN_STRIDE = 0x9E3779B9  # Its multiples spread a group's parameters evenly over the noise.


def gather(
    index: int,
    group: Group,
    positions: Iterable[int],
    states: Mapping[Tensor, State],
    options: Options,
) -> Iterator[tuple[Batch, Sequence[State]]]:
    """Batches of the parameters at `positions` that have a gradient, each with their states."""
    parameters, partitions, muon = group["params"], group.get("partitions", ()), group.get("muon")
    if len(parameters) != len(partitions):
        raise InputError(
            f"A group now has {len(parameters)} parameters, not {len(partitions)}. Add "
            "parameters with add_param_group. To shard the state, use FSDP2, not ZeRO."
        )
    alike, decaying = defaultdict(list), group["decays"]
    for position in positions:
        p = parameters[position]
        if (gradient := p.grad) is None:
            continue
        state, text, is_muon = states[p], partitions[position], muon and muon[position]
        if not state:
            _check_parameters([p], [gradient], partition := Partition.from_text(text))
            state |= options.new_state(p, partition, bool(is_muon))
        is_sharded = type(p) is not nn.Parameter and is_distributed(p)
        place = (p.device_mesh, p.placements) if is_sharded else p.device
        key = (text, state["step"], decaying[position], is_muon, p.dtype, place)
        alike[key] += p, gradient, state, position  # Flat: so many tuples would wake the collector.

    for (text, done, decays, is_muon, *_), members in alike.items():
        partition, step = Partition.from_text(text), done + 1
        weights, gradients, its_states, places = (members[column::4] for column in range(4))
        _check_parameters(weights, gradients, partition)
        if not (partition.neurons and partition.width):
            continue
        is_int8, shift = options.is_int8(partition), noise_offset(index, step)
        scalars = _step_scalars(group, step, decays)
        if is_muon:  # It has no bias correction.
            scalars = scalars._replace(step_size=float(group["lr"]) * update_scale(partition.shape))
        batch = Batch(
            weights,
            gradients,
            momenta=_column(its_states, CODES if is_int8 else MOMENTUM, partition.shape),
            variances=[] if is_muon else _column(its_states, VARIANCE, (partition.blocks,)),
            scales=_column(its_states, SCALE, (partition.neurons,)) if is_int8 else [],
            noise_offsets=[shift + place * _GOLDEN_STRIDE for place in places],
            partition=partition,
            scalars=scalars,
            stochastic=options.stochastic_rounding,
        )
        yield batch, its_states


def _column(states: Sequence[State], key: str, shape: tuple[int, ...]) -> list[Tensor]:
    tensors = [state[key] for state in states if key in state]
    if len(tensors) != len(states) or {tensor.shape for tensor in tensors} != {shape}:
        raise InputError("A parameter's state has other shapes than its blocks. Clear it.")
    return tensors


def _step_scalars(group: Group, step: int, decays: bool) -> StepScalars:
    beta1, beta2 = map(float, group["betas"])
    decay = float(group["weight_decay"]) if decays else 0.0
    lr, eps = float(group["lr"]), float(group["eps"])
    return StepScalars.at(step, lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)


def _check_parameters(
    parameters: Sequence[Tensor], gradients: Sequence[Tensor], partition: Partition
) -> None:
    if is_flattened(parameters[0]):
        raise InputError(f"A parameter has been flattened. {FLATTENED_ADVICE}")
    if changed := {tensor.shape for tensor in (*parameters, *gradients)} - {partition.shape}:
        raise InputError(
            f"A parameter of shape {partition.shape} now has the shape {tuple(changed.pop())}. "
            "Build the optimiser after resizing the model. To shard it, use FSDP2, not FSDP1."
        )
    if {g.layout for g in gradients} != {torch.strided} or not parameters[0].is_floating_point():
        raise InputError("Adam-mini takes neither sparse gradients nor complex parameters.")
