"""Stored tensors: safetensors files with a format and a version, written whole or not at all."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import InputError, first_line
from .atomic import atomic_write
from .formats import check_version


@dataclass(frozen=True)
class TensorFormat:
    """One kind of file.

    Attributes:
        name: Such as "mcci/checkpoint".
        version: Raised with any change that an older reader would misread.
        advice: What to do about a file that is missing, damaged or of another kind.
    """

    name: str
    version: int
    advice: str = "Move or delete it."

    def write(self, path: Path, tensors: Mapping[str, Tensor], **about: str) -> None:
        """Store tensors, and texts about them. If that fails, what was at `path` stays whole."""
        write_tensors(path, tensors, format=self.name, version=str(self.version), **about)

    def read(self, path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors, on the CPU, and the texts."""
        tensors, about = read_tensors(path, advice=self.advice)
        if about.get("format") != self.name or not about.get("version", "").isdecimal():
            raise InputError(f"{path}: this is no {self.name} file. {self.advice}")
        check_version(path, int(about["version"]), self.version)
        return tensors, about


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **about: str) -> None:
    """Write a safetensors file. Tied tensors are stored once under each name."""
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    with atomic_write(path) as draft:
        try:
            save_file(plain, draft, about)
        except SafetensorError as error:  # It wraps the system's error, such as a full disk.
            raise OSError(errno.EIO, first_line(error), str(path)) from error


def read_tensors(path: Path, *, advice: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata. They are copies, so the file may be replaced."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: this file is missing or damaged. {advice}") from error


def training_state(
    weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer
) -> dict[str, Tensor]:
    """A model's weights and its optimiser's state, under one set of names."""
    tensors = {f"model/{name}": value for name, value in weights.items()}
    for number, fields in optimizer.state_dict()["state"].items():
        tensors |= {f"{number}/{name}": value for name, value in fields.items()}
    return tensors


def restore_training(
    tensors: Mapping[str, Tensor], optimizer: torch.optim.Optimizer
) -> dict[str, Tensor]:
    """Load the optimiser's part of a `training_state`, and return the weights."""
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    weights, state = {}, {}
    for key, value in tensors.items():
        owner, _, name = key.partition("/")
        if owner == "model":
            weights[name] = value
            continue
        if value.ndim:  # A fused step goes by position in memory, so it needs the weight's layout.
            value = torch.empty_like(parameters[int(owner)]).copy_(value)
        state.setdefault(int(owner), {})[name] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return weights
