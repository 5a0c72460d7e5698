"""Copy and store the part of a model's weights that this process holds, sharded or not."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..errors import InputError


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 or ZeRO-3 has split the weights, so that each forward pass is collective."""
    from torch.distributed.fsdp import FSDPModule

    return any(isinstance(module, FSDPModule) for module in model.modules()) or any(
        hasattr(weight, "ds_tensor") for weight in model.parameters()
    )


def reshard(model: nn.Module) -> None:
    """Split the weights again. FSDP2 leaves the root's whole after a pass without a backward."""
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()


def local_weights(model: nn.Module, *, only_trained: bool = False) -> dict[str, Tensor]:
    """This process's own storage of each weight. Writing to it changes the model."""
    reshard(model)
    return {
        name: _storage(weight)
        for name, weight in model.named_parameters()
        if weight.requires_grad or not only_trained
    }


def copy_weights(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    """Overwrite each of `target`'s tensors in place."""
    with torch.no_grad():
        for name, weight in target.items():
            weight.copy_(source[name])


class ShardFile:
    """More weights in a checkpoint: one file, or one for each rank if the model is sharded."""

    def __init__(self, name: str, model: nn.Module, args: Any) -> None:
        is_split = is_sharded(model)
        part = f"-{args.process_index + 1}-of-{args.world_size}" if is_split else ""
        self._name, self._writes = f"{name}{part}.safetensors", is_split or args.should_save

    def write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        if self._writes:
            folder.mkdir(parents=True, exist_ok=True)
            save_file({name: w.contiguous() for name, w in weights.items()}, folder / self._name)

    def read(self, folder: Path, option: str) -> dict[str, Tensor]:
        """The weights, which the trainer's `option` needs to go on."""
        if not (folder / self._name).exists():
            raise InputError(
                f"{folder} has no {self._name}, which `{option}` needs to resume. Resume with the "
                "release, the options and the number of ranks that wrote it, or start again."
            )
        return load_file(folder / self._name)


def _storage(weight: Any) -> Tensor:
    if hasattr(weight, "ds_tensor"):
        return weight.ds_tensor.data
    return weight.data.to_local() if hasattr(weight.data, "to_local") else weight.data
