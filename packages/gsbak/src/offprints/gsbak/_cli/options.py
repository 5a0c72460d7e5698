"""The options of `audit`. Nothing heavy is imported here."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.types import NonNegativeFloat, PositiveFloat

from offprints.shared.cli.options import Device, Seed, Switch, TrustRemoteCode, up_to
from offprints.shared.errors import InputError

PICTURES = "adversarial/**/*.*.png"  # What --eight-bit saves: each image's name, and then ".png".


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Options:
    """What decides each image's search, apart from the budget.

    Args:
        k: How many of the top classes count.
        targets: The k classes, by name or number, that shall be on top. By default the goal is to
            push the model's own top class out of the top k.
        preset: Our search, or the paper's.
        reduction: Only the lowest 1/reduction of the frequencies along each side are searched.
        margin: How far the goal must be passed, in logits.
        eight_bit: Count only images that a PNG file holds exactly, and save them in --out.
        decimals: Show the search only probabilities, rounded to this many decimals.
        image_size: The side to which images are cut. By default the model's own, and for
            --function each image's.
        seed: For the probes.
    """

    k: Annotated[int, up_to(10**6)] = 1
    targets: Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)] = ()
    preset: Literal["fast", "paper"] = "fast"
    reduction: Annotated[int, up_to(10**4)] = 4
    margin: NonNegativeFloat = 1e-4
    eight_bit: Switch = False
    decimals: Annotated[int | None, up_to(15, least=0)] = None
    image_size: Annotated[int | None, up_to(4096)] = None
    seed: Seed = 0


_Several = Parameter(consume_multiple=True, show_default=False)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The classifier.

    Args:
        model: A Hugging Face or timm image classifier, by name or folder, or an ONNX file.
        function: In its place, FILE.py:NAME or MODULE:NAME of a function that maps a tensor of
            images (N, 3, H, W) in [0, 1] to their scores (N, classes). It may call your server.
        scores: What a function or an ONNX model returns. "multilabel" is a probability for each
            class on its own. By default "probabilities" if the first image's are such as a softmax
            gives, and otherwise "logits".
        mean: What an ONNX model needs subtracted from pixels in [0, 1]: one value, or one for each
            channel.
        std: What they are then divided by.
        dtype: Of the model and its queries. Half precision would round the probes' effect away.
    """

    model: str | None = None
    function: str | None = None
    scores: Literal["logits", "probabilities", "multilabel"] | None = None
    mean: Annotated[tuple[float, ...], _Several] = ()
    std: Annotated[tuple[PositiveFloat, ...], _Several] = ()
    device: Device = None
    dtype: Literal["float32", "float64"] = "float32"
    trust_remote_code: TrustRemoteCode = False

    @property
    def is_onnx(self) -> bool:
        return (self.model or "").lower().endswith(".onnx")

    def check(self) -> None:
        """Refuse flags that this kind of model would ignore, or that it lacks."""
        if (self.model is None) == (self.function is None):
            raise InputError("Give the classifier as either --model or --function.")
        if self.scores and not (self.function or self.is_onnx):
            raise InputError("--scores is for --function and ONNX models. Leave it out.")
        if not self.is_onnx and (self.mean or self.std):
            raise InputError("--mean and --std are for ONNX models. Leave them out.")
        if self.is_onnx and not (self.mean and self.std):
            raise InputError(
                "An ONNX file does not say how its images are normalised. Give --mean and --std, "
                "such as --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225, or 0 and 1 for none."
            )
        if not all(map(math.isfinite, (*self.mean, *self.std))):
            raise InputError("--mean or --std is not finite. Give numbers.")
        if (largest := max((*self.mean, *self.std), default=0)) > 1:
            raise InputError(
                f"--mean or --std holds {largest:g}, but they apply to pixels in [0, 1]. Divide "
                "both by 255."
            )
        if self.is_onnx and (self.device not in (None, "cpu") or self.dtype != "float32"):
            raise InputError("An ONNX model runs on the CPU in float32. Otherwise use --function.")
