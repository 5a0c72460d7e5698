"""The commands' options. Nothing heavy is imported here."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.types import PositiveFloat

from offprints.shared.cli.options import IgnoreSize, Seed, Switch, up_to

from .._method.config import LONGEST_SIDE, MOST_EPOCHS, MOST_IN_A_BATCH, Indicator, Optimizer

Side = Annotated[int, up_to(LONGEST_SIDE, least=8)]
BackboneDtype = Annotated[
    Literal["float32", "bfloat16"],
    Parameter(help="What the backbone computes in. All weights and the spectrum stay in float32."),
]
UNRECORDED = "the backbone's configuration and normalisation"  # By 0.1, for Hugging Face's.


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How images are read.

    Args:
        skip_broken: Leave out images that cannot be read, instead of stopping.
    """

    skip_broken: Switch = False
    ignore_size: IgnoreSize = False


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options that decide a trained model. Their names are hashed into a run's key.

    Args:
        backbone: cnn, a small network for images of about 32 pixels; timm/NAME; or a Hugging Face
            image model's name or folder.
        mode: By default a pretrained backbone is frozen, and cnn is trained from scratch.
        indicator: What takes the blame for a trigger: a matched filter, a small learned network,
            the paper's network, or nothing.
        image_size: The side to which images are squeezed. By default their usual one, up to 224.
        backbone_size: Resize them again for the backbone alone, as small ones need.
        epochs: Passes over the images.
        batch_size: Images in a step.
        optimizer: Adadelta is the paper's.
        learning_rate: By default 0.005 for AdamW, and 0.1 for Adadelta.
        backbone_learning_rate: In fine-tuning, a fiftieth of the other by default.
        no_flip: Do not mirror images, as for digits or text. A frozen backbone sees no mirroring.
        seed: For the weights, the order and any poison.
    """

    backbone: str = "cnn"
    mode: Literal["frozen", "finetune", "scratch"] | None = None
    indicator: Indicator = "matched"
    image_size: Side | None = None
    backbone_size: Side | None = None
    epochs: Annotated[int, up_to(MOST_EPOCHS)] = 10
    batch_size: Annotated[int, up_to(MOST_IN_A_BATCH, least=4)] = 64
    optimizer: Optimizer = "adamw"
    learning_rate: PositiveFloat | None = None
    backbone_learning_rate: PositiveFloat | None = None
    no_flip: Switch = False
    seed: Seed = 0
