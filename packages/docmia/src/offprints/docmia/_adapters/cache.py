"""The formats and keys of the tensors that are stored so that a long audit can resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offprints.shared.io.cache import content_key
from offprints.shared.io.tensors import TensorFormat
from offprints.shared.lm import weights_digest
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


def model_key(model: Any) -> str:
    """A hash of a model's weights, buffers and configuration, but not of where it came from."""

    def without_provenance(config: dict[Any, Any]) -> dict[Any, Any]:
        return {
            name: without_provenance(value) if isinstance(value, dict) else repr(value)
            for name, value in config.items()
            if name not in ("_name_or_path", "transformers_version", "architectures", "dtype")
        }

    buffers = tensors_key(dict(model.named_buffers()))
    return content_key(weights_digest(model), buffers, without_provenance(model.config.to_dict()))
