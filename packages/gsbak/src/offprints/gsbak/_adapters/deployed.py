"""A classifier of which only the scores are known: a user's function, or an ONNX file."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from offprints.shared.errors import InputError, first_line, require_extra
from offprints.shared.io.identity import file_digest, function_identity

from .._math.goal import Scores
from .black_box import Model, query
from .images import to_pixels
from .load import Classifier, normaliser

_CPU = torch.device("cpu")


def from_function(
    name: str,
    function: Model,
    example: Image.Image,
    *,
    size: int | None,
    scores: Scores | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Classifier:
    """A function from [0, 1] pixels to scores. Its answer to `example` shows its classes."""
    identity = function_identity(function).key
    pixels = partial(to_pixels, sides=(size, size) if size else None)
    return _classifier(name, function, identity, pixels, example, scores, device, dtype)


def from_onnx(
    path: Path,
    example: Image.Image,
    *,
    size: int | None,
    mean: Sequence[float],
    std: Sequence[float],
    scores: Scores | None,
) -> Classifier:
    """A graph with one input of normalised images, whose first output is the scores."""
    require_extra("onnxruntime", package="gsbak", extra="onnx")
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no common base.
        raise InputError(f"{path}: it is no ONNX model ({first_line(error):.150}).") from error
    inputs = session.get_inputs()
    batch, channels, sides, is_channels_last = _layout(path, inputs)
    if not (sides or size):
        raise InputError(f"{path} takes images of any size. Give its usual one as --image-size.")
    if {len(mean), len(std)} - {1, channels}:
        raise InputError(f"{path} takes {channels} channels. Give that many in --mean and --std.")
    normalise, first_output = normaliser(mean, std, _CPU), session.get_outputs()[0].name

    def run(images: np.ndarray) -> Any:
        padded = np.resize(images, (batch or len(images), *images.shape[1:]))
        return np.asarray(session.run([first_output], {inputs[0].name: padded})[0])[: len(images)]

    def function(images: Tensor) -> np.ndarray:
        images = normalise(images).permute(0, 2, 3, 1) if is_channels_last else normalise(images)
        found = np.concatenate([run(part.numpy()) for part in images.split(batch or len(images))])
        return found[:, :, 0, 0] if found.shape[2:] == (1, 1) else found

    pixels = partial(to_pixels, sides=(size, size) if size else sides, channels=channels)
    identity = file_digest(path), list(mean), list(std)
    return _classifier(str(path), function, identity, pixels, example, scores, _CPU, torch.float32)


def _layout(
    path: Path, inputs: Sequence[Any]
) -> tuple[int | None, int, tuple[int, int] | None, bool]:
    """The batch size and the sides, where they are fixed; the channels; and if those come last."""
    found = "; ".join(f"{entry.type} of shape {entry.shape}" for entry in inputs)
    if len(inputs) != 1 or inputs[0].type != "tensor(float)" or len(inputs[0].shape) != 4:
        raise InputError(
            f"{path} takes {found:.150}, and not one batch of float32 images. Call it from a "
            "function, and give that as --function."
        )
    batch, *shape = (side if isinstance(side, int) else None for side in inputs[0].shape)
    is_channels_last = shape[0] not in (1, 3) and shape[2] in (1, 3)
    channels, height, width = (shape[2], *shape[:2]) if is_channels_last else shape
    return batch, channels or 3, (height, width) if height and width else None, is_channels_last


def _classifier(
    name: str,
    function: Model,
    identity: object,
    pixels: Callable[[Image.Image], Tensor],
    example: Image.Image,
    scores: Scores | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Classifier:
    def network(images: Tensor) -> Tensor:
        try:
            return torch.from_numpy(query(function, images))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{name} failed on images of shape {tuple(images.shape)}: {type(error).__name__}: "
                f"{first_line(error).rstrip('.'):.200}. Check it, and --image-size."
            ) from error

    with torch.no_grad():
        (first,) = network(pixels(example)[None].to(device, dtype) / 255)
    if scores is None:  # Rounded or hidden probabilities may add up to far less than 1.
        is_softmax = first.min() >= 0 and first.max() <= 1 and first.sum() < 1.1
        scores = "probabilities" if is_softmax else "logits"
    classes = [str(number) for number in range(len(first))]
    return Classifier(
        name,
        network,
        lambda images: images,
        pixels,
        classes,
        device,
        multilabel=scores == "multilabel",
        dtype=dtype,
        gives_probabilities=scores != "logits",
        identity=identity,
    )
