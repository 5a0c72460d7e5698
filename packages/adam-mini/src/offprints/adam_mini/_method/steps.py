"""Take a step: in one pass where a kernel can, and otherwise measure first and then apply."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from .._math import update
from .._math.muon import orthogonalize
from .._math.update import Batch, update_variances
from .backends import Backend, select_kernels
from .shards import Shard, complete_statistics, is_distributed, to_local

_MOST_NEURONS = 2**20  # Measured at a time, which bounds the temporaries.
_MOST_MUON_WEIGHTS = 2**26  # Orthogonalised at a time, likewise.


def take_steps(batches: Sequence[Batch], backend: Backend) -> None:
    """Update each parameter's weights and moments in place."""
    sharded = [batch for batch in batches if is_distributed(batch.weights[0])]
    whole = [batch for batch in batches if not is_distributed(batch.weights[0])]
    # The largest first: a GPU then has work while the rest are launched.
    whole.sort(key=lambda batch: -len(batch.weights) * batch.weights[0].numel())
    for_threads = defaultdict(list)
    for batch in whole:
        kernels = select_kernels(batch, backend)
        if kernels is update or not batch.variances or not kernels.takes_one_pass(batch.partition):
            for part in batch.split(_MOST_NEURONS // batch.partition.neurons):
                _finish(part, part, kernels.measure(part), None, kernels, backend)
        elif kernels.ON_GPU:
            kernels.step(batch)
        else:
            for_threads[kernels].append(batch)  # They share out all batches at once.
    for kernels, its_batches in for_threads.items():
        kernels.step(*its_batches)
    if sharded:
        _step_shards(sharded, backend)
    # Autograd cannot see a kernel's writes, and must still notice a weight that changed under it.
    torch.autograd.graph.increment_version([p for batch in batches for p in batch.weights])


def _step_shards(batches: Sequence[Batch], backend: Backend) -> None:
    """Step DTensor parameters, whose blocks may be spread over several ranks."""
    local, shards = zip(*map(to_local, batches), strict=True)
    kernels = [select_kernels(batch, backend) for batch in local]
    partial = [module.measure(batch) for module, batch in zip(kernels, local, strict=True)]
    statistics = complete_statistics(batches, shards, partial)
    for arguments in zip(batches, local, statistics, shards, kernels, strict=True):
        _finish(*arguments, backend)


def _finish(
    whole: Batch,
    local: Batch,
    statistics: Tensor,
    shard: Shard | None,
    kernels: ModuleType,
    backend: Backend,
) -> None:
    """Update the part of a batch that this rank holds, given what was measured on all of it."""
    if whole.variances:
        statistics[0] = update_variances(whole, statistics[0])
    if shard:
        if whole.scales:
            torch._foreach_copy_(list(whole.scales), statistics[1].unbind())
        statistics = statistics[..., shard.neurons]
    if whole.variances:
        return kernels.apply(local, statistics.contiguous())
    size = max(1, _MOST_MUON_WEIGHTS // whole.weights[0].numel())
    for part, its_statistics in zip(local.split(size), statistics.split(size, 1), strict=True):
        _step_muon(part, its_statistics.contiguous(), shard, backend)


def _step_muon(batch: Batch, statistics: Tensor, shard: Shard | None, backend: Backend) -> None:
    """Muon is `apply` twice, around the orthogonalisation."""
    weight, scalars = batch.weights[0], batch.scalars
    directions = weight.new_zeros(len(batch.weights), *weight.shape, dtype=_muon_dtype(weight))

    # Update the momentum. A step of −1 from zero leaves Nesterov's direction behind.
    nesterov = scalars._replace(decay_factor=1.0, lookahead=scalars.momentum_gain)
    first = replace(batch, weights=directions.unbind(), scalars=nesterov, stochastic=False)
    statistics[0] = -1
    select_kernels(first, backend).apply(first, statistics)

    updates = orthogonalize(shard.gather(directions) if shard else directions)
    updates = shard.scatter(updates) if shard else updates

    # Move the weights. With a gain of 1 the momentum is the update, so any buffer can hold it.
    second = replace(
        batch,
        gradients=updates.unbind(),
        momenta=first.weights,
        scales=[],
        scalars=scalars._replace(momentum_gain=1.0),
    )
    statistics[0] = scalars.step_size
    select_kernels(second, backend).apply(second, statistics)


def _muon_dtype(weight: Tensor) -> torch.dtype:
    """Bfloat16, as in torch's Muon, unless the processor would have to emulate it."""
    if weight.dtype == torch.float64:
        return torch.float64
    return torch.bfloat16 if not weight.is_cpu or _cpu_has_bfloat16() else torch.float32


@cache
def _cpu_has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
