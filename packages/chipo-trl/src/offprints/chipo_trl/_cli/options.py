"""The flags that `train` and `sweep` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from offprints.shared.cli.training import TrainFlags

if TYPE_CHECKING:
    from offprints.shared.trainer.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Options(TrainFlags):
    """What `train` and `sweep` share.

    Args:
        alpha: The exponent of the χ² term: 1 by default, and 0 for DPO.
        gamma: The weight of the KL term: 1 by default.
        overflow: How the exponential is tamed: tangent by default.
    """

    alpha: float | None = None
    gamma: float | None = None
    overflow: Literal["tangent", "clamp", "none"] | None = None

    def set_up(self, **more: object) -> "Setup":
        """Read the configuration and the data, and size the model up."""
        from offprints.shared.trainer.setup import set_up

        from .._adapters.config import ChiPOConfig

        recipe = self.recipe(ChiPOConfig, **more)
        return set_up(recipe, package="chipo-trl", ignore_size=self.ignore_size)
