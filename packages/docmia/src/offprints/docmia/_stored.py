"""Tensors on disk, so that a long job resumes: safetensors files with a format and a version."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.results import replacing


@dataclass(frozen=True)
class TensorFormat:
    """One kind of file. With no path, nothing is read or written."""

    name: str
    version: int

    def write(self, path: Path | None, tensors: Mapping[str, Tensor]) -> None:
        if path:
            plain = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
            with replacing(path) as draft:
                save_file(plain, draft, {"format": self.name, "version": str(self.version)})

    def read(self, path: Path | None, device: torch.device) -> dict[str, Tensor]:
        if not (path and path.exists()):
            return {}
        try:
            with safe_open(path, "pt") as file:
                about, names = file.metadata() or {}, file.keys()
                tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        except SafetensorError as error:
            raise InputError(f"{path}: this file is damaged. Delete it.") from error
        if about.get("format") != self.name or int(about["version"]) > self.version:
            raise InputError(
                f"{path}: this is no {self.name} file of a version up to {self.version}. Upgrade "
                "the package, or delete it."
            )
        return tensors


RESIDUALS = TensorFormat("docmia/residuals", 1)
CHECKPOINT = TensorFormat("docmia/checkpoint", 1)


def tensors_key(tensors: Mapping[str, Tensor]) -> str:
    """A name that changes whenever any of the tensors does."""
    digest = hashlib.sha256()
    for name, each in sorted(tensors.items()):
        digest.update(f"{name} {each.dtype} {tuple(each.shape)}".encode())
        digest.update(each.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
