"""What `train` and `self-test` share: the model of their options, and work that resumes."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.cache import content_key
from offprints.shared.io.tensors import TensorFormat, restore_training, training_state
from offprints.shared.progress import note, tracker

from ._backbones import Blueprint, open_backbone
from ._classifier import over_batches
from ._folder import Pictures
from ._model import MCCI
from ._options import Training
from ._training import DEFAULT_RATES, Course, Recipe

_CHECKPOINT, _FEATURES = TensorFormat("mcci/checkpoint", 1), TensorFormat("mcci/features", 1)
_CHUNK = 512  # Images whose features are stored together.


def choose_device(name: str | None) -> torch.device:
    """The device of --device, or a GPU if there is one."""
    try:
        return torch.zeros(
            1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"--device {name} is not here ({first_line(error):.80}). Try cpu."
        ) from error


def digest(*tensors: Tensor) -> str:
    """A name that changes with any of the tensors' bytes."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.cpu().contiguous().numpy().data)
    return total.hexdigest()


@dataclass(frozen=True)
class Workshop:
    """An untrained model, how it is to be trained, and where unfinished work is kept.

    Attributes:
        key: A hash of the images, the options and the first weights.
    """

    model: MCCI
    blueprint: Blueprint
    recipe: Recipe
    key: str
    scratch: Path | None

    @classmethod
    def of(
        cls, pictures: Pictures, options: Training, device: str | None, out: Path | None
    ) -> "Workshop":
        mode = options.mode or ("scratch" if options.backbone == "cnn" else "frozen")
        if options.backbone == "cnn" and mode != "scratch":
            raise InputError(f"--mode {mode} needs a pretrained --backbone, such as timm/resnet18.")
        if mode == "frozen" and options.backbone_learning_rate:
            raise InputError(
                "--backbone-learning-rate does nothing to a frozen one. Add --mode finetune."
            )
        place = choose_device(device)
        backbone, blueprint = open_backbone(
            options.backbone,
            size=options.backbone_size or pictures.side,
            pretrained=mode != "scratch",
            seed=options.seed,
        )
        model = MCCI(
            backbone,
            num_classes=len(pictures.classes),
            image_size=pictures.side,
            indicator=options.indicator,
            frozen=mode == "frozen",
            mean=blueprint.mean,
            std=blueprint.std,
            backbone_size=options.backbone_size,
            seed=options.seed,
        )
        rate = options.learning_rate or DEFAULT_RATES[options.optimizer]
        recipe = Recipe(
            epochs=options.epochs,
            batch_size=options.batch_size,
            optimizer=options.optimizer,
            learning_rate=rate,
            backbone_learning_rate=options.backbone_learning_rate
            or (rate / 50 if mode == "finetune" else None),
            flip=False if options.no_flip else None,
            seed=options.seed,
        )
        tensors = digest(pictures.pixels, *backbone.state_dict().values())
        key = content_key(pictures.names, options, tensors)
        return cls(model.to(place), blueprint, recipe, key, out and out / "unfinished")

    def encode(self, pixels: Tensor) -> Tensor:
        """The frozen backbone's features. Each finished chunk is kept for a later run."""
        parts = []
        with tracker("Features") as update:
            for start in range(0, len(pixels), _CHUNK):
                chunk = pixels[start : start + _CHUNK]
                path = self.scratch and self.scratch / _file(
                    self.key, _FEATURES.name, digest(chunk)
                )
                if path and path.exists():
                    parts.append(_FEATURES.read(path)[0]["features"])
                    continue
                features = over_batches(
                    self.model,
                    chunk,
                    self.model.semantic.features,
                    progress=lambda done, _, start=start: update(start + done, len(pixels)),
                )
                parts.append(features)
                if path:
                    _FEATURES.write(path, {"features": features})
        return torch.cat(parts)

    def train(self, name: str, course: Course) -> list[float]:
        """Run a course, or the rest of it, with a checkpoint after each epoch. Gives the losses."""
        assert self.scratch is not None
        path = self.scratch / _file(self.key, _CHECKPOINT.name, name)
        losses = _resume(path, course) if path.exists() else []
        with tracker(name) as update:
            for loss in course.run(len(losses), progress=update):
                losses.append(loss)
                _CHECKPOINT.write(path, _state(course), losses=json.dumps(losses))
        return losses

    def tidy(self) -> None:
        """Delete the checkpoints and features, once the result is stored."""
        if self.scratch and self.scratch.is_dir():
            for path in self.scratch.glob(f"{self.key}-*.safetensors"):
                path.unlink()
            if not any(self.scratch.iterdir()):
                self.scratch.rmdir()


def _file(key: str, *parts: str) -> str:
    return f"{key}-{content_key(parts)}.safetensors"


def _state(course: Course) -> dict[str, Tensor]:
    weights = {
        name: value
        for name, value in course.model.state_dict().items()
        if not (course.model.frozen and name.startswith("semantic.backbone."))
    }
    return training_state(weights, course.optimizer)


def _resume(path: Path, course: Course) -> list[float]:
    tensors, about = _CHECKPOINT.read(path)
    weights = restore_training(tensors, course.optimizer)
    course.model.load_state_dict(weights, strict=not course.model.frozen)
    losses = json.loads(about["losses"])
    note(f"Resuming after epoch {len(losses)}.")
    return losses
