"""An exported classifier on disk: JSON and safetensors, and no pickle."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from offprints.shared.errors import InputError, first_line
from offprints.shared.results import Format, replacing

from ._backbones import Blueprint
from ._classifier import Classifier
from ._seeds import seeded

_MODEL = Format("mcci/model", 1, ("offprints-mcci", "torch"))


def save_classifier(
    plain: nn.Module, blueprint: Blueprint, classes: Sequence[str], image_size: int, folder: Path
) -> None:
    """Write model.safetensors, and then model.json, which marks the model as whole."""
    write_tensors(folder / "model.safetensors", plain.state_dict(), format="pt")
    sizes = {"image_size": image_size, "backbone_size": plain.backbone_size}
    _MODEL.write(folder / "model.json", {"classes": classes, **sizes, "backbone": blueprint})


def load_classifier(folder: str | PathLike[str]) -> Any:
    """The classifier that `mcci train` wrote, on the CPU and in evaluation mode.

    Returns:
        A module from raw pixels to logits, with the attributes `classes`, the names in order, and
        `image_size`, the side to which it was trained to have images resized.
    """
    path = Path(folder) / "model.json"
    if not path.is_file():
        raise InputError(f"{folder} holds no model.json. Give the --out folder of `mcci train`.")
    about, (weights, _) = _MODEL.read(path), read_tensors(path.with_suffix(".safetensors"))
    try:
        blueprint, side = Blueprint(**about["backbone"]), about["image_size"]
        with seeded(0):
            plain: Any = Classifier(
                blueprint.build(),
                num_classes=len(about["classes"]),
                shape=(3, side, side),
                mean=blueprint.mean,
                std=blueprint.std,
                backbone_size=about["backbone_size"],
            )
        plain.load_state_dict(weights)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} does not describe the weights beside it ({first_line(error)}). Train again."
        ) from error
    plain.classes, plain.image_size = tuple(about["classes"]), side
    return plain.eval()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **about: str) -> None:
    """Write a safetensors file, whole or not at all."""
    unshared = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(path) as draft:
        save_file(unshared, draft, about)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata."""
    try:
        with safe_open(path, "pt") as file:
            return load_file(path), file.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is missing or damaged. Train again, with --overwrite.") from error
