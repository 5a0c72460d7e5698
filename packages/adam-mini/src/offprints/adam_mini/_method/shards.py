"""Parameters that are DTensors, as under FSDP2 and tensor parallelism.

A rank holds a shard of the weights, gradient and first moment, but all of the second moment and of
int8's scales, so a checkpoint of those fits any world size. A shard may cut through a block: each
rank measures what it has, and one all-reduce completes all the sums.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._math.partition import Partition
from .._math.update import Batch


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Its module is slow to import, and absent from some builds."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that this rank holds.

    Attributes:
        mesh: The parameter's device mesh.
        placements: Its placement along each dimension of the mesh.
        shape: The whole parameter's shape.
        neurons: The indices of this rank's neurons in the whole parameter.
        noise_offset: The index of this rank's first weight. If it holds whole rows, its rounding is
            then the same as without sharding.
    """

    mesh: Any
    placements: Any
    shape: tuple[int, ...]
    neurons: Tensor
    noise_offset: int

    def gather(self, parts: Tensor) -> Tensor:
        """From a stack of this rank's parts of several such tensors, the stack of the wholes."""
        from torch.distributed.tensor import DTensor

        whole = torch.empty(self.shape, device="meta")
        layout: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
        tensors = (DTensor.from_local(part, self.mesh, self.placements, **layout) for part in parts)
        return torch.stack([tensor.full_tensor() for tensor in tensors]).to(parts.device)

    def scatter(self, wholes: Tensor) -> Tensor:
        """The inverse of `gather`, which needs no communication."""
        parts = [_distribute(whole, self.mesh, self.placements).to_local() for whole in wholes]
        return torch.stack(parts).to(wholes.device)


def to_local(batch: Batch) -> tuple[Batch, Shard]:
    """The same batch on this rank's local tensors, and where they lie in the whole parameters."""
    whole: Any = batch
    mesh, placements = whole.weights[0].device_mesh, whole.weights[0].placements
    weights = [weight.to_local() for weight in whole.weights]
    shard = _shard(batch.partition, mesh, placements, weights[0].device)
    # A gradient may be placed otherwise, such as a partial sum under sequence parallelism.
    gradients = [
        g if g.placements == placements else g.redistribute(mesh, placements)
        for g in whole.gradients
    ]
    local = replace(
        batch,
        weights=weights,
        gradients=[gradient.to_local() for gradient in gradients],
        momenta=[momentum.to_local() for momentum in whole.momenta],
        variances=[],
        scales=torch.stack(whole.scales)[:, shard.neurons].unbind() if batch.scales else [],
        noise_offsets=[offset + shard.noise_offset for offset in batch.noise_offsets],
        partition=Partition(tuple(weights[0].shape), batch.partition.axes),
    )
    return local, shard


def complete_statistics(
    batches: Sequence[Batch], shards: Sequence[Shard], partial: Sequence[Tensor]
) -> list[Tensor]:
    """From what this rank measured, the statistics of the whole parameters.

    Each way of sharding takes one all-reduce for the sums, and with int8 one for the scales.
    """
    complete, reductions = [], defaultdict(list)
    for batch, shard, local in zip(batches, shards, partial, strict=True):
        complete.append(statistics := local.new_zeros(*local.shape[:2], batch.partition.neurons))
        statistics[..., shard.neurons] = local
        dimensions = tuple(i for i, p in enumerate(shard.placements) if not p.is_replicate())
        if batch.variances:
            reductions[shard.mesh, dimensions, "SUM"].append(statistics[0].view(-1))
        if batch.scales:
            reductions[shard.mesh, dimensions, "MAX"].append(statistics[1].view(-1))
    for (mesh, dimensions, name), members in reductions.items():
        packed = torch.cat(members).to(mesh.device_type)  # Offloaded parameters are on the CPU.
        for dimension in dimensions:
            operation = getattr(torch.distributed.ReduceOp, name)
            torch.distributed.all_reduce(packed, operation, group=mesh.get_group(dimension))
        for member, total in zip(members, packed.split(list(map(len, members))), strict=True):
            member.copy_(total)
    return complete


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Shard a full tensor, which every rank has, in the same way as `parameter`."""
    return _distribute(tensor, parameter.device_mesh, parameter.placements)


def _distribute(tensor: Tensor, mesh: Any, placements: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


@cache
def _shard(partition: Partition, mesh: Any, placements: Any, device: torch.device) -> Shard:
    from torch.distributed.tensor import Replicate

    def local_numbers(axes: tuple[int, ...]) -> Tensor:
        """Torch shards a numbering of these axes as it did the weights, uneven cuts included."""
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        numbers = torch.arange(math.prod(sizes), device="cpu").view(sizes)
        along = [p if getattr(p, "dim", None) in axes else Replicate() for p in placements]
        return _distribute(numbers, mesh, along).to_local().flatten()

    shape = partition.shape
    first = [int(local_numbers((axis,))[:1].sum()) for axis in range(len(shape))]
    offset = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(first))
    return Shard(mesh, placements, shape, local_numbers(partition.axes).to(device), offset)
