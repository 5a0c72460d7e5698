"""An exported classifier on disk: JSON and safetensors, and no pickle."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.formats import MALFORMED, Format
from offprints.shared.io.tensors import read_tensors, write_tensors
from offprints.shared.torch_utils import seeded

from .._adapters.backbones import BackboneSpec
from .classifier import Classifier

_MODEL = Format("mcci/model", 1, ("offprints-mcci", "torch"))


def save_classifier(
    plain: nn.Module, spec: BackboneSpec, classes: Sequence[str], image_size: int, folder: Path
) -> None:
    """Write model.safetensors, and then model.json, which marks the model as whole."""
    write_tensors(folder / "model.safetensors", plain.state_dict(), format="pt")
    sizes = {"image_size": image_size, "backbone_size": plain.backbone_size}
    _MODEL.write(folder / "model.json", {"classes": classes, **sizes, "backbone": spec})


def load_classifier(folder: str | PathLike[str]) -> Any:
    """The classifier that `mcci train` wrote, on the CPU and in evaluation mode.

    Returns:
        A module from raw pixels to logits, with the attributes `classes`, the names in order, and
        `image_size`, the side to which it was trained to have images resized.
    """
    path = Path(folder) / "model.json"
    if not path.is_file():
        raise InputError(f"{folder} holds no model.json. Give the --out folder of `mcci train`.")
    about = _MODEL.read(path)
    weights, _ = read_tensors(path.with_suffix(".safetensors"), advice="Train again.")
    try:
        spec, side = BackboneSpec(**about["backbone"]), about["image_size"]
        with seeded(0):
            plain: Any = Classifier(
                spec.build(),
                num_classes=len(about["classes"]),
                shape=(3, side, side),
                mean=spec.mean,
                std=spec.std,
                backbone_size=about["backbone_size"],
            )
        plain.load_state_dict(weights)
    except InputError:
        raise
    except (*MALFORMED, RuntimeError) as error:
        raise InputError(
            f"{path} does not describe the weights beside it ({first_line(error)}). Train again."
        ) from error
    plain.classes, plain.image_size = tuple(about["classes"]), side
    return plain.eval()
