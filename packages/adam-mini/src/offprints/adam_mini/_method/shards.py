"""Parameters that are DTensors, as under FSDP2 and tensor parallelism.

A rank holds a shard of the weights, gradient and first moment, but all of the second moment, so a
checkpoint of that fits any world size. A shard may cut through a block: each rank sums what it has,
and one all-reduce completes all the sums.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._math.partition import Partition
from .._math.update import ParameterStep


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Its module is slow to import, and absent from some builds."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that this rank holds.

    Attributes:
        mesh: The parameter's device mesh.
        sharded_dims: The mesh's dimensions over which ranks hold different parts.
        neurons: The indices of this rank's neurons in the whole parameter.
    """

    mesh: Any
    sharded_dims: tuple[int, ...]
    neurons: Tensor

    def block_sums(self, partition: Partition, neuron_sums: Tensor) -> Tensor:
        """This rank's share of each block's sum."""
        all_neurons = neuron_sums.new_zeros(partition.neurons)
        all_neurons[self.neurons] = neuron_sums
        return partition.pool(all_neurons)

    def select(self, values: Tensor) -> Tensor:
        """From a value for each neuron of the whole parameter, pick those of this rank."""
        return values.flatten()[self.neurons]


def to_local_step(job: ParameterStep) -> tuple[ParameterStep, Shard]:
    """The same step on this rank's local tensors, and where they lie in the whole parameter."""
    whole: Any = job
    mesh, placements = whole.weight.device_mesh, whole.weight.placements
    gradient = whole.gradient
    if gradient.placements != placements:  # Such as a partial sum, under sequence parallelism.
        gradient = gradient.redistribute(mesh, placements)
    local = replace(
        job,
        weight=whole.weight.to_local(),
        gradient=gradient.to_local(),
        momentum=whole.momentum.to_local(),
    )
    return local, _shard(job.partition, mesh, placements, local.weight.device)


def all_reduce_sums(shards: Sequence[Shard], sums: Sequence[Tensor]) -> None:
    """All-reduce the block sums in place, with one call for each way of sharding."""
    by_sharding = defaultdict(list)
    for shard, partial in zip(shards, sums, strict=True):
        by_sharding[shard.mesh, shard.sharded_dims].append(partial)
    for (mesh, sharded_dims), members in by_sharding.items():
        packed = torch.cat(members).to(mesh.device_type)  # Offloaded parameters are on the CPU.
        for dimension in sharded_dims:
            torch.distributed.all_reduce(packed, group=mesh.get_group(dimension))
        for partial, total in zip(
            members, packed.split([len(partial) for partial in members]), strict=True
        ):
            partial.copy_(total)


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Shard a full tensor, which every rank has, in the same way as `parameter`."""
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


@cache
def _shard(partition: Partition, mesh: Any, placements: Any, device: torch.device) -> Shard:
    from torch.distributed.tensor import Replicate, distribute_tensor

    # Torch shards the neurons' numbers as it did the weights: uneven and strided cuts included.
    numbers = torch.arange(partition.neurons, device="cpu").view(partition.neuron_shape)
    neuron_placements = [
        p if getattr(p, "dim", None) in partition.axes else Replicate() for p in placements
    ]
    local_numbers = distribute_tensor(
        numbers, mesh, neuron_placements, src_data_rank=None
    ).to_local()
    sharded_dims = tuple(
        index for index, placement in enumerate(placements) if not placement.is_replicate()
    )
    return Shard(mesh, sharded_dims, local_numbers.to(device))
