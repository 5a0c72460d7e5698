"""What `train` and `self-test` share: building the model, cached features and checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.io.tensors import TensorFormat, restore_training, training_state
from offprints.shared.progress import note, tracker
from offprints.shared.torch_utils import tensor_digest

from .._adapters.backbones import BackboneSpec, load_backbone
from .._adapters.images import LabelledImages
from .._method.classifier import map_batches
from .._method.config import DEFAULT_LEARNING_RATES, TrainConfig
from .._method.model import MCCI
from .._method.trainer import Trainer
from .options import UNRECORDED, TrainOptions

_CHECKPOINT, _FEATURES = TensorFormat("mcci/checkpoint", 2), TensorFormat("mcci/features", 1)
_CHUNK = 512  # Images whose features are stored together.


@dataclass(frozen=True)
class TrainingRun:
    """An untrained model, its training settings, and the files from which training resumes.

    Attributes:
        model: Only copies of it are trained.
        key: A hash of the images, the options, the initial weights and the backbone's settings.
        unfinished: The folder for checkpoints and cached features, if there is an --out.
    """

    model: MCCI
    spec: BackboneSpec
    config: TrainConfig
    key: str
    unfinished: Path | None

    @classmethod
    def of(
        cls,
        pictures: LabelledImages,
        options: TrainOptions,
        device: str | None,
        out: Path | None,
        *,
        dtype: str = "float32",
        overwrite: bool = False,
    ) -> "TrainingRun":
        """Build the model that the flags describe."""
        mode = options.mode or ("scratch" if options.backbone == "cnn" else "frozen")
        if options.backbone == "cnn" and mode != "scratch":
            raise InputError(f"--mode {mode} needs a pretrained --backbone, such as timm/resnet18.")
        if mode == "frozen" and options.backbone_learning_rate:
            raise InputError(
                "--backbone-learning-rate does nothing to a frozen one. Add --mode finetune."
            )
        torch_device = choose_device(device)
        backbone, spec = load_backbone(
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
            mean=spec.mean,
            std=spec.std,
            backbone_size=options.backbone_size,
            seed=options.seed,
        )
        rate = options.learning_rate or DEFAULT_LEARNING_RATES[options.optimizer]
        config = TrainConfig(
            epochs=options.epochs,
            batch_size=options.batch_size,
            optimizer=options.optimizer,
            learning_rate=rate,
            backbone_learning_rate=options.backbone_learning_rate
            or (rate / 50 if mode == "finetune" else None),
            flip=False if options.no_flip else None,
            seed=options.seed,
        )
        tensors = tensor_digest([pictures.pixels, *backbone.state_dict().values()])
        key = content_key(pictures.names, options, tensors)
        folders = [name.split("/")[0] for name in pictures.names]
        labels = [pictures.classes[label] for label in pictures.labels.tolist()]
        if labels != folders or pictures.classes != sorted(
            pictures.classes
        ):  # Otherwise the names hold the labels.
            key = content_key(key, labels, pictures.classes)
        if pictures.corners is not None:
            key = content_key(key, tensor_digest([pictures.corners]))
        if spec.library == "transformers":  # Its files, and not only its name, give its settings.
            from offprints.shared.lm import model_key

            if out:
                _clear_released_run(out, key, overwrite=overwrite)
            key = content_key(key, model_key(backbone.model), spec.mean, spec.std)
        if dtype != "float32":
            model.semantic.autocast, key = getattr(torch, dtype), content_key(key, dtype)
        return cls(model.to(torch_device), spec, config, key, out and out / "unfinished")

    def encode(self, pixels: Tensor) -> Tensor:
        """The frozen backbone's features. Each finished chunk is kept for a later run."""
        parts = []
        with tracker("Features") as update:
            for start in range(0, len(pixels), _CHUNK):
                chunk = pixels[start : start + _CHUNK]
                path = self.unfinished and self.unfinished / _file_name(
                    self.key, _FEATURES.name, tensor_digest([chunk])
                )
                if path and path.exists():
                    parts.append(_FEATURES.read(path)[0]["features"])
                    continue
                features = map_batches(
                    self.model,
                    chunk,
                    self.model.semantic.features,
                    progress=lambda done, _, start=start: update(start + done, len(pixels)),
                )
                parts.append(features)
                if path:
                    _FEATURES.write(path, {"features": features})
        return torch.cat(parts)

    def train(self, name: str, trainer: Trainer) -> list[float]:
        """Train, or resume, with a checkpoint after each epoch. Returns each epoch's loss."""
        assert self.unfinished is not None
        path = self.unfinished / _file_name(self.key, _CHECKPOINT.name, name)
        losses = _resume(path, trainer) if path.exists() else []
        with tracker(name) as update:
            for loss in trainer.run(len(losses), progress=update):
                losses.append(loss)
                _CHECKPOINT.write(path, _checkpoint_tensors(trainer), losses=json.dumps(losses))
        return losses

    def delete_unfinished(self) -> None:
        """Delete the checkpoints and features, once the result is stored."""
        if self.unfinished and self.unfinished.is_dir():
            for path in self.unfinished.glob(f"{self.key}-*.safetensors"):
                path.unlink()
            if not any(self.unfinished.iterdir()):
                self.unfinished.rmdir()


def _clear_released_run(out: Path, key: str, *, overwrite: bool) -> None:
    """Refuse an unfinished run that 0.1 stored under this key, or with `overwrite` delete it."""
    for path in out.glob(f"unfinished/{key}-*.safetensors"):
        if not overwrite:
            raise InputError(
                f"{out} holds an unfinished run of release 0.1, which does not record "
                f"{UNRECORDED}. Finish it with that release, or add --overwrite to start again."
            )
        path.unlink()


def _file_name(key: str, *parts: str) -> str:
    return f"{key}-{content_key(parts)}.safetensors"


def _checkpoint_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """The weights, without a frozen backbone's, and the optimiser's state."""
    weights = {
        name: value
        for name, value in trainer.model.state_dict().items()
        if not (trainer.model.frozen and name.startswith("semantic.backbone."))
    }
    return training_state(weights, trainer.optimizer)


def _resume(path: Path, trainer: Trainer) -> list[float]:
    """Load a checkpoint into the trainer, and return the finished epochs' losses."""
    tensors, about = _CHECKPOINT.read(path)
    weights = restore_training(tensors, trainer.optimizer)
    trainer.model.load_state_dict(weights, strict=not trainer.model.frozen)
    losses = json.loads(about["losses"])
    note(f"Resuming after epoch {len(losses)}.")
    return losses
