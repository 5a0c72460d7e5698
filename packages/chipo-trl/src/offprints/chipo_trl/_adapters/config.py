"""χPO's options, added to TRL's."""

from dataclasses import dataclass, field
from typing import cast

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.losses import OF_THE_MARGIN

from .._math.loss import Link, Overflow


@public
@dataclass
class ChiPOConfig(PairConfig):
    """TRL's `DPOConfig`, with the parameters of `chipo_loss`.

    `max_kl`, `fast_path` and the other options that both trainers add are on the page of the TRL
    trainers.

    Args:
        alpha: The exponent of the χ² term. One is the paper's link, and zero is DPO.
        gamma: The weight of the KL term.
        overflow: `"tangent"`, the paper's `"clamp"`, or `"none"`.
        reward_range: The largest reward gap believed possible, which places the tangent's knee.
        margin_clip: The paper's outer clip of the margin, if any.
    """

    alpha: float = field(default=1.0, metadata={"help": "Exponent of the χ² term; 0 is DPO."})
    gamma: float = field(default=1.0, metadata={"help": "Weight of the KL term."})
    overflow: str = field(
        default="tangent", metadata={"help": "How exp is tamed: tangent, clamp or none."}
    )
    reward_range: float = field(
        default=10.0, metadata={"help": "Largest reward gap believed possible; places the knee."}
    )
    margin_clip: float | None = field(
        default=None, metadata={"help": "Clip the margin to plus or minus this."}
    )

    def __post_init__(self) -> None:
        link_of(self)
        if self.margin_clip is not None and not set(self.loss_names) & set(OF_THE_MARGIN):
            raise InputError(
                f"`margin_clip` has no effect on `loss_type={self.loss_type!r}`. Leave it out."
            )
        super().__post_init__()


def link_of(config: ChiPOConfig) -> Link:
    """The link that a configuration describes."""
    overflow = cast(Overflow, config.overflow)
    return Link(
        config.beta, config.alpha, config.gamma, overflow, config.reward_range, config.margin_clip
    )
