"""The formats and keys of the tensors that are stored so that a long audit can resume."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.io.tensors import TensorFormat
from offprints.shared.torch_utils import tensor_digest

RESIDUALS = TensorFormat("docmia/residuals", 1)
CHECKPOINT = TensorFormat("docmia/checkpoint", 1)


def read_if_exists(
    kind: TensorFormat, path: Path | None, device: torch.device
) -> dict[str, Tensor]:
    """The tensors that an earlier run stored at `path`, or none if there is no such file."""
    tensors, _ = kind.read(path) if path and path.exists() else ({}, {})
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def tensors_key(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the tensors' names, dtypes, shapes and values."""
    parts: list[Tensor | str] = []
    for name, tensor in sorted(tensors.items()):
        parts += [f"{name} {tensor.dtype} {tuple(tensor.shape)}", tensor]
    return tensor_digest(parts)[:32]
