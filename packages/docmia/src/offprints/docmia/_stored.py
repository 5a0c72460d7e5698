"""Tensors on disk, so that a long job resumes: safetensors files with a format and a version."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.io.tensors import TensorFormat

RESIDUALS = TensorFormat("docmia/residuals", 1)
CHECKPOINT = TensorFormat("docmia/checkpoint", 1)


def read_kept(kind: TensorFormat, path: Path | None, device: torch.device) -> dict[str, Tensor]:
    """What an earlier run left at `path`, if anything."""
    tensors, _ = kind.read(path) if path and path.exists() else ({}, {})
    return {name: each.to(device) for name, each in tensors.items()}


def tensors_key(tensors: Mapping[str, Tensor]) -> str:
    """A name that changes whenever any of the tensors does."""
    digest = hashlib.sha256()
    for name, each in sorted(tensors.items()):
        digest.update(f"{name} {each.dtype} {tuple(each.shape)}".encode())
        digest.update(each.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
