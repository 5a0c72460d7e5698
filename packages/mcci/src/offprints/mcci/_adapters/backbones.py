"""Backbones by name: our small network, timm's and Hugging Face's."""

import inspect
import json
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from offprints.shared.errors import InputError, first_line, require_extra
from offprints.shared.torch_utils import seeded

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class BackboneSpec:
    """All that is needed to build a backbone again without its weights, and to feed it."""

    library: Literal["mcci", "timm", "transformers"]
    config: dict[str, Any]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def build(self) -> nn.Module:
        """The backbone, with random weights. Nothing is downloaded."""
        if self.library == "mcci":
            return small_cnn()
        if self.library == "timm":
            require_extra("timm", package="mcci", extra="timm")
            import timm

            name = self.config["architecture"]
            if ":" in name or not timm.is_model(name):
                raise InputError(f"timm has no architecture {name!r}. Upgrade it.")
            size = {"img_size": self.config["img_size"]} if "img_size" in self.config else {}
            return timm.create_model(name, num_classes=0, **size)
        require_extra("transformers", package="mcci", extra="hf")
        from transformers import AutoConfig, AutoModel

        # These settings can name code to download, and a file is not trusted with that.
        safe = {k: v for k, v in self.config.items() if not k.endswith(("_implementation", "_map"))}
        config = AutoConfig.for_model(**safe)
        return _TransformersEncoder(AutoModel.from_config(config, trust_remote_code=False).float())


def load_backbone(
    name: str, *, size: int, pretrained: bool, seed: int
) -> tuple[nn.Module, BackboneSpec]:
    """A backbone and its spec. `name` is "cnn", "timm/NAME", or a Hugging Face name or folder."""
    with seeded(seed):
        if name == "cnn":
            return small_cnn(), BackboneSpec("mcci", {}, (0.47,), (0.25,))
        try:
            if name.startswith("timm/"):
                return _from_timm(name.removeprefix("timm/"), size, pretrained)
            return _from_transformers(name, pretrained)
        except InputError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"--backbone {name} cannot be loaded ({first_line(error):.150}). Give cnn, "
                "timm/NAME, or a Hugging Face image model's name or folder."
            ) from error


def _from_timm(name: str, size: int, pretrained: bool) -> tuple[nn.Module, BackboneSpec]:
    require_extra("timm", package="mcci", extra="timm")
    import timm

    pretrained_config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    assert pretrained_config is not None
    sized: dict[str, Any] = {"img_size": size} if pretrained_config.fixed_input_size else {}
    model = timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)
    return model, BackboneSpec(
        "timm", {"architecture": name, **sized}, pretrained_config.mean, pretrained_config.std
    )


def _from_transformers(name: str, pretrained: bool) -> tuple[nn.Module, BackboneSpec]:
    require_extra("transformers", package="mcci", extra="hf")
    from transformers import ImageProcessingMixin

    from offprints.shared.lm import Checkpoint, silence_logs
    from offprints.shared.lm.options import LoadOptions

    silence_logs()  # It would list the classifier's weights, which are not used.
    loading = LoadOptions(device="cpu", dtype="float32")
    checkpoint = Checkpoint(name, loading, package="mcci", kind="image-encoder")
    if checkpoint.is_adapter:
        raise InputError(f"--backbone {name} is an adapter. Merge it into its base model.")
    try:
        processing, _ = ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        raise InputError(
            f"--backbone {name} has no preprocessor_config.json to give its pixels' mean and "
            "spread. Give an image model, saved with its image processor."
        ) from None
    mean = tuple(processing.get("image_mean", _IMAGENET[0]))
    std = tuple(processing.get("image_std", _IMAGENET[1]))
    config = getattr(checkpoint.config, "vision_config", checkpoint.config)  # CLIP's image tower.
    if hasattr(config, "mask_ratio"):  # A masked autoencoder hides patches even when evaluating.
        config.mask_ratio = 0.0
    settings = json.loads(config.to_json_string(use_diff=False)) | {"model_type": config.model_type}
    spec = BackboneSpec("transformers", settings, mean, std)
    if not pretrained:
        return spec.build(), spec
    return _TransformersEncoder(checkpoint.load(config=config)), spec


def as_backbone(model: Any) -> nn.Module:
    """A user's module as a backbone. A Hugging Face model loses its classification head."""
    if not isinstance(model, nn.Module):
        raise InputError(f"`backbone` is {model!r:.40}. Give a module, such as a timm model.")
    if getattr(model, "main_input_name", None) == "pixel_values" and hasattr(model, "base_model"):
        return _TransformersEncoder(model.base_model)
    return model


class _TransformersEncoder(nn.Module):
    """A Hugging Face image model as a function of pixels, of any size that it can take."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        # ViT's pooler is a further layer, which checkpoints of classifiers leave untrained.
        self.class_token = hasattr(getattr(model, "pooler", None), "dense")

    def forward(self, pixels: Tensor) -> Any:
        output = self.model(pixel_values=pixels, **self.options)
        return output.last_hidden_state[:, 0] if self.class_token else output


def small_cnn() -> nn.Sequential:
    """Four convolutions for RGB images of about 32 by 32. Saved models depend on its layout."""
    layers = nn.Sequential()
    for inputs, outputs, *kernel in ((3, 24, 4, 2), (24, 48, 3, 2), (48, 48, 3, 1), (48, 96, 3, 2)):
        layers.append(nn.Conv2d(inputs, outputs, *kernel, padding=1, bias=False))
        layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
    return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
