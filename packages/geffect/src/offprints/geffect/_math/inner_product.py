"""Inner products and norms of gradients, summed in float64. The G-effect is ⟨∇R, ∇L⟩."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from offprints.shared.errors import InputError

# Elements that are widened to float64 at once: what stays in a CPU's cache, or fills a GPU.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**25

Chunk = list[tuple[Tensor, Tensor]]


def dot(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The sum of the dot products of pairs of tensors, each on the device of its first.

    Many tensors are widened into one buffer by a foreach copy, so a GPU gets a few large kernels,
    and is waited for once.
    """
    products = []
    for chunk in _chunks(pairs):
        device, sizes = chunk[0][0].device, [len(first) for first, _ in chunk]
        buffers = torch.empty(2, sum(sizes), dtype=torch.float64, device=device)
        for buffer, parts in zip(buffers, zip(*chunk, strict=True), strict=True):
            torch._foreach_copy_(buffer.split(sizes), [part.to(device) for part in parts])
        products.append(buffers[0] @ buffers[1])
    total = torch.stack([value.to(products[0].device) for value in products]) if products else None
    return 0.0 if total is None else finite(total.sum().item())


def _chunks(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Chunk]:
    """Flat pieces of the pairs, in groups that fit one device's chunk."""
    chunk: Chunk = []
    filled = 0
    for first, second in pairs:
        flat = first.detach().flatten()
        flat = flat.cpu() if flat.is_mps else flat  # It has no float64.
        size = _CPU_CHUNK if flat.is_cpu else _GPU_CHUNK
        for piece in zip(flat.split(size), second.detach().flatten().split(size), strict=True):
            if chunk and (filled + len(piece[0]) > size or flat.device != chunk[0][0].device):
                yield chunk
                chunk, filled = [], 0
            chunk.append(piece)
            filled += len(piece[0])
    if chunk:
        yield chunk


def norm(parts: Iterable[Tensor]) -> float:
    """The Euclidean norm of a gradient that is given as one tensor for each weight."""
    return math.sqrt(dot((part, part) for part in parts))


def finite(value: float) -> float:
    """The value, unless it is NaN or infinite."""
    if not math.isfinite(value):
        raise InputError(
            f"The model gives {value}. Check its weights, or load it in float32. If it was being "
            "unlearned, lower the learning rate."
        )
    return value
