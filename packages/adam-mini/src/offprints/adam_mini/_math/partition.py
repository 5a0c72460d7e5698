"""How one tensor is cut into blocks. Nothing here knows what the tensor is for."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

POOLED = 0  # The span of segments that all share one block, such as a fused layer's values.


class Segment(NamedTuple):
    """Consecutive neurons, `span` to a block. All `POOLED` segments share the last block."""

    neurons: int
    span: int


@dataclass(frozen=True)
class Partition:
    """The blocks of a tensor.

    A neuron is a slice with fixed indices on `axes`: a row for `(0,)`, a column for `(1,)`, one
    expert's row for `(0, 1)`. The neurons, in row-major order, are cut by `pattern`, which repeats
    until none is left.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    pattern: tuple[Segment, ...] = (Segment(1, 1),)

    def __post_init__(self) -> None:
        if not self.fits(self.pattern, self.neurons):
            raise ValueError(f"its {self.neurons} outputs do not divide into such blocks")

    @staticmethod
    def fits(pattern: Sequence[tuple[int, int]], neurons: int) -> bool:
        """Whether whole blocks fill each segment, and whole patterns the neurons."""
        is_valid = all(n > 0 and span >= 0 and n % (span or 1) == 0 for n, span in pattern)
        return bool(pattern) and is_valid and neurons % sum(n for n, _ in pattern) == 0

    @classmethod
    def by_entry(cls, shape: Sequence[int]) -> "Partition":
        """One block for each weight, which is AdamW."""
        return cls(tuple(shape), tuple(range(len(shape))))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Partition":
        """One block. A matrix is still summed row by row, which keeps a long sum accurate."""
        if len(shape) < 2 or not shape[0]:
            return cls(tuple(shape), ())
        return cls(tuple(shape), (0,), (Segment(shape[0], shape[0]),))

    def to_text(self) -> str:
        """The form that checkpoints hold: a string, as checkpointers take nested lists apart."""
        return json.dumps([self.shape, self.axes, self.pattern], separators=(",", ":"))

    @staticmethod
    @cache
    def from_text(text: str) -> "Partition":
        """The inverse of `to_text`."""
        shape, axes, pattern = json.loads(text)
        return Partition(tuple(shape), tuple(axes), tuple(Segment(*pair) for pair in pattern))

    @cached_property
    def neurons(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @cached_property
    def period(self) -> int:
        """The number of neurons in one repeat of the pattern."""
        return sum(length for length, _ in self.pattern)

    @cached_property
    def summed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @cached_property
    def width(self) -> int:
        """The number of weights in one neuron."""
        return math.prod(self.shape[axis] for axis in self.summed_axes)

    @cached_property
    def neuron_shape(self) -> tuple[int, ...]:
        """The shape in which one value for each neuron broadcasts against the tensor."""
        return tuple(size if axis in self.axes else 1 for axis, size in enumerate(self.shape))

    @cached_property
    def has_pool(self) -> bool:
        return any(span == POOLED for _, span in self.pattern)

    @cached_property
    def blocks(self) -> int:
        per_period = sum(length // span for length, span in self.pattern if span)
        return self.neurons // self.period * per_period + self.has_pool

    @cached_property
    def is_by_neuron(self) -> bool:
        return all(span == 1 for _, span in self.pattern)

    @cached_property
    def stride(self) -> int | None:
        """In row-major order, the distance between a neuron's weights, if it is constant."""
        summed = self.summed_axes
        if summed and summed[-1] - summed[0] >= len(summed):
            return None
        return math.prod(self.shape[summed[-1] + 1 :]) if summed else 1

    def pool(self, values: Tensor) -> Tensor:
        """Sum values of shape `(tensors, neurons)` over each block, into `(tensors, blocks)`."""
        if self.is_by_neuron:
            return values
        # No `index_add`: on a GPU its order varies, and replicas of a model would drift apart.
        pieces = values.unflatten(1, (-1, self.period)).split([n for n, _ in self.pattern], dim=2)
        spans = [(piece, span) for piece, (_, span) in zip(pieces, self.pattern, strict=True)]
        block_sums = [piece.unflatten(2, (-1, span)).sum(3) for piece, span in spans if span]
        sums = [torch.cat(block_sums, dim=2).flatten(1)] if block_sums else []
        if self.has_pool:
            pooled = torch.cat([piece for piece, span in spans if not span], dim=2)
            sums.append(pooled.sum((1, 2))[:, None])
        return torch.cat(sums, dim=1)

    def mean(self, sums: Tensor) -> Tensor:
        """Divide each block's sum by its number of weights."""
        return sums / (self.width if self.is_by_neuron else _block_sizes(self, sums))

    def spread(self, values: Tensor) -> Tensor:
        """Give each neuron its block's value: from `(tensors, blocks)` to `(tensors, neurons)`."""
        return values if self.is_by_neuron else values[:, _block_of_neuron(self, values)]


def _cached_per_device(
    make: Callable[[Partition, torch.device], Tensor],
) -> Callable[[Partition, Tensor], Tensor]:
    """Cache a tensor for each partition and device, except under tracing with fake tensors."""
    cached = cache(make)
    return lambda partition, like: (cached if type(like) is Tensor else make)(
        partition, like.device
    )


@_cached_per_device
def _block_of_neuron(partition: Partition, device: torch.device) -> Tensor:
    """Each neuron's block, shape `(neurons,)`."""
    blocks, first = [], 0
    for length, span in partition.pattern * (partition.neurons // partition.period):
        if span == POOLED:
            blocks += [partition.blocks - 1] * length
        else:
            blocks += [first + neuron // span for neuron in range(length)]
            first += length // span
    return torch.tensor(blocks, dtype=torch.int64, device=device)


@_cached_per_device
def _block_sizes(partition: Partition, device: torch.device) -> Tensor:
    """Each block's number of weights, shape `(1, blocks)`."""
    neurons = torch.ones(1, partition.neurons, dtype=torch.int64, device=device)
    return partition.pool(neurons) * partition.width
