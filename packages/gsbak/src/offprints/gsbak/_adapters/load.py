"""A Hugging Face or timm classifier as a function of [0, 1] pixels."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from offprints.shared.devices import choose_device
from offprints.shared.errors import InputError, first_line, require_extra
from offprints.shared.io.cache import content_key
from offprints.shared.torch_utils import full_precision, tensor_digest

_TEST_COLOUR = (40, 120, 200)


@dataclass(frozen=True)
class Classifier:
    """A network, with its normalisation inside and its resizing outside.

    Attributes:
        name: As the user gave it.
        network: Takes normalised images.
        normalise: Maps [0, 1] pixels to those.
        resize_and_crop: Resizes and crops a picture as the model's makers do.
        classes: Their names.
        device: The network's.
        multilabel: Whether the model says that its classes are independent.
        dtype: The network's.
        gives_probabilities: Whether it has applied a softmax or a sigmoid already.
        identity: What stands for the weights of a network that is no torch module.
    """

    name: str
    network: Any
    normalise: Callable[[Tensor], Tensor]
    resize_and_crop: Callable[[Image.Image], Tensor]
    classes: list[str]
    device: torch.device
    multilabel: bool = False
    dtype: torch.dtype = torch.float32
    gives_probabilities: bool = False
    identity: object = None

    def __call__(self, images: Tensor) -> Tensor:
        with full_precision():
            output = self.network(self.normalise(images))
        return getattr(output, "logits", output)

    def pixels(self, picture: Image.Image) -> Tensor:
        """The picture as the model sees it, in 8 bits, shape `(C, H, W)`."""
        return (
            self.resize_and_crop(picture).float().round().clamp(0, 255).to(torch.uint8).contiguous()
        )

    @cached_property
    def key(self) -> str:
        """A hash of the weights and the normalisation."""
        if self.identity is not None:
            return content_key(self.identity, self.multilabel, self.gives_probabilities)
        ramp = torch.linspace(0, 1, 6, device=self.device).view(2, 3, 1, 1)
        tensors = [self.normalise(ramp), *self.network.state_dict().values()]
        return content_key([tensor_digest([tensor]) for tensor in tensors], self.multilabel)

    def class_number(self, text: str, where: str) -> int:
        """The class that a number or a name stands for. Any of a class's synonyms will do."""
        text = " ".join(text.split()).casefold()
        if text.isdecimal() and int(text) < len(self.classes):
            named = [number for number, name in enumerate(self.classes) if name == text]
            if named and int(text) not in named:
                raise InputError(f"{where}: {text} is one class's name, and another's number.")
            return int(text)
        names = [name.casefold() for name in self.classes]
        found = [number for number, name in enumerate(names) if name == text]
        found = found or [n for n, name in enumerate(names) if text in name.split(", ")]
        if len(found) != 1:
            problem = f"fits the classes {found}" if found else "is no class of the model"
            hint = f"or a name such as {self.classes[0]!r}"
            if names == [str(number) for number in range(len(names))]:
                hint = "as its classes have no names"
            raise InputError(
                f"{where}: {text!r:.60} {problem}. Give a number from 0 to {len(names) - 1}, "
                f"{hint}."
            )
        return found[0]


def load_classifier(
    name: str,
    size: int | None,
    device: str | None,
    *,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> Classifier:
    """Load a timm model with timm, and any other with Transformers."""
    torch_device, torch_dtype = choose_device(device, dtype=dtype), getattr(torch, dtype)
    try:
        if source := _timm_source(name):
            loaded = _from_timm(name, source, size, torch_device)
        else:
            loaded = _from_transformers(name, size, torch_device, trust_remote_code)
        return replace(loaded, network=loaded.network.to(torch_dtype), dtype=torch_dtype)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(
            f"Cannot load the model {name!r}: {first_line(error).rstrip('.'):.200}. Give an image "
            "classifier's name on the Hugging Face Hub, or its folder."
        ) from error


def _timm_source(name: str) -> str | None:
    """The name as `timm.create_model` takes it, or None if the model is not timm's."""
    if name.startswith(("hf-hub:", "local-dir:")):
        return name
    if Path(name).is_dir():
        config = json.loads((Path(name) / "config.json").read_bytes())
        return f"local-dir:{name}" if "architecture" in config else None
    if name.startswith("timm/"):
        return f"hf-hub:{name}"
    return None if "/" in name else name


def normaliser(mean: Any, std: Any, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Subtracts each channel's mean, and divides by its standard deviation."""
    mean, std = (torch.tensor(values, device=device).view(-1, 1, 1) for values in (mean, std))
    return lambda images: (images - mean) / std


def _from_timm(name: str, source: str, size: int | None, device: torch.device) -> Classifier:
    require_extra("timm", package="gsbak", extra="timm")
    import timm
    import timm.data

    network: Any = timm.create_model(source, pretrained=True).eval().to(device)
    if not network.num_classes:
        raise InputError(f"{name} has no classification head. Give a trained classifier.")
    config = timm.data.resolve_model_data_config(network)
    channels, *sides = config["input_size"]
    config["input_size"] = (channels, *([size, size] if size else sides))
    transform = timm.data.create_transform(**config, normalize=False)

    def resize_and_crop(picture: Image.Image) -> Tensor:
        return transform(picture.convert("L") if channels == 1 else picture).float()

    classes = network.pretrained_cfg.get("label_names")
    if not classes and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        classes = [info.index_to_description(number) for number in range(network.num_classes)]
    classes = [str(label) for label in classes or range(network.num_classes)]
    normalise = normaliser(config["mean"], config["std"], device)
    return Classifier(name, network, normalise, resize_and_crop, classes, device)


def _from_transformers(
    name: str, size: int | None, device: torch.device, trust_remote_code: bool
) -> Classifier:
    require_extra("transformers", "torchvision", package="gsbak", extra="hf")
    import transformers

    from offprints.shared.lm import Checkpoint, silence_logs
    from offprints.shared.lm.options import LoadOptions

    silence_logs()
    loading = LoadOptions(device=str(device), dtype="float32", trust_remote_code=trust_remote_code)
    network = Checkpoint(name, loading, package="gsbak", kind="image-classifier").load()
    processor: Any = transformers.AutoImageProcessor.from_pretrained(
        name, trust_remote_code=trust_remote_code
    )

    def process(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0].float()

    # Processors scale and normalise in many ways. All are affine, so a black and a white
    # picture give the mean and the standard deviation.
    black, white = (process(Image.new("RGB", (64, 64), fill)) for fill in ("black", "white"))
    middle = (slice(None), black.shape[1] // 2, black.shape[2] // 2)
    std = 1 / (white[middle] - black[middle])
    mean = -black[middle] * std

    # Some also reorder the channels to BGR, which a picture of one colour reveals.
    colour = process(Image.new("RGB", (64, 64), _TEST_COLOUR))[middle]
    seen = 255 * (colour * std + mean)
    order = seen.argsort().argsort()
    if len(seen) == 3 and not torch.allclose(
        seen, torch.tensor(_TEST_COLOUR).float()[order], atol=1
    ):
        raise InputError(
            f"The processor of {name} does more than scale and reorder colours. Wrap it and the "
            "model in a function, and call `attack` from Python."
        )

    def resize_and_crop(picture: Image.Image) -> Tensor:
        pixels = 255 * (process(picture) * std[:, None, None] + mean[:, None, None])
        pixels = pixels[order.argsort()]
        if size is None:
            return pixels
        resize = torch.nn.functional.interpolate
        return resize(pixels[None], (size, size), mode="bicubic", antialias=True)[0]

    config = network.config
    classes = [str(config.id2label[number]) for number in range(config.num_labels)]
    scale, channels = normaliser(mean.tolist(), std.tolist(), device), order.tolist()

    def normalise(images: Tensor) -> Tensor:
        return scale(images[:, channels])

    multilabel = config.problem_type == "multi_label_classification"
    return Classifier(name, network, normalise, resize_and_crop, classes, device, multilabel)
