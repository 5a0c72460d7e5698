"""The options of `audit`. Nothing heavy is imported here."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.types import NonNegativeFloat

from offprints.shared.cli.options import Seed, Switch, up_to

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
        image_size: The side to which images are cut. By default the model's own.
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
