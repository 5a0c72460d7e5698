"""Parameters that are DTensors, as under FSDP2 and tensor parallelism.

A rank holds a shard of p, g and m, and all of v, so a checkpoint of v fits any world size. A shard
may cut through a block: each rank sums what it has, and one all-reduce completes all the sums.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ._partition import Partition
from ._update import Job


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Its module is slow to import, and absent from some builds."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that this rank holds.

    Attributes:
        mesh: The parameter's device mesh.
        cut_along: The mesh's dimensions over which ranks hold different parts.
        neurons: The indices, among the whole parameter's neurons, of those here.
    """

    mesh: Any
    cut_along: tuple[int, ...]
    neurons: Tensor

    def block_sums(self, partition: Partition, neuron_sums: Tensor) -> Tensor:
        """This rank's share of each block's sum."""
        everywhere = neuron_sums.new_zeros(partition.neurons)
        everywhere[self.neurons] = neuron_sums
        return partition.pool(everywhere)

    def select(self, values: Tensor) -> Tensor:
        """From a value for each neuron, those of the neurons here."""
        return values.flatten()[self.neurons]


def localise(job: Job) -> tuple[Job, Shard]:
    """The same job on this rank's plain tensors, and where they lie in the whole."""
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


def add_across_ranks(shards: Sequence[Shard], sums: Sequence[Tensor]) -> None:
    """Complete each shard's block sums in place, with one call for each way of sharding."""
    alike = defaultdict(list)
    for shard, own in zip(shards, sums, strict=True):
        alike[shard.mesh, shard.cut_along].append(own)
    for (mesh, cut_along), members in alike.items():
        packed = torch.cat(members).to(mesh.device_type)  # Offloaded parameters are on the CPU.
        for dimension in cut_along:
            torch.distributed.all_reduce(packed, group=mesh.get_group(dimension))
        for own, total in zip(members, packed.split([len(own) for own in members]), strict=True):
            own.copy_(total)


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Cut a whole tensor, which every rank has, as `parameter` is cut."""
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


@cache
def _shard(partition: Partition, mesh: Any, placements: Any, device: torch.device) -> Shard:
    from torch.distributed.tensor import Replicate, distribute_tensor

    # Torch shards the neurons' numbers as it did the weights: uneven and strided cuts included.
    numbers = torch.arange(partition.neurons, device="cpu").view(partition.neuron_shape)
    cuts = [p if getattr(p, "dim", None) in partition.axes else Replicate() for p in placements]
    here = distribute_tensor(numbers, mesh, cuts, src_data_rank=None).to_local()
    cut_along = tuple(index for index, each in enumerate(placements) if not each.is_replicate())
    return Shard(mesh, cut_along, here.to(device))
