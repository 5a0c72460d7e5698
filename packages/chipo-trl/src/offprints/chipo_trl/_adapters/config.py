"""χPO's options, added to TRL's."""

from dataclasses import dataclass, field
from typing import cast

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.trainer.config import PairConfig

from .._math.loss import MARGIN_LOSSES, Link, Overflow


@public
@dataclass
class ChiPOConfig(PairConfig):
    """TRL's `DPOConfig`, with the parameters of `chipo_loss` and two options of the trainer.

    Args:
        alpha: The exponent of the χ² term. One is the paper's link, and zero is DPO.
        gamma: The weight of the KL term.
        overflow: `"tangent"`, the paper's `"clamp"`, or `"none"`.
        reward_range: The largest reward gap believed possible, which places the tangent's knee.
        margin_clip: The paper's outer clip of the margin, if any.

    Other Parameters:
        fast_path (str | bool): `True` applies the head at completion positions only, drops padding
            and computes each prompt once. `"auto"`, the default, does that on a CPU and only the
            first elsewhere. `False` computes full logits on padded rows.
        drop_bad_rows (bool): Leave out, with a warning, the rows that cannot be trained on. By
            default the first one is an error.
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
        names = [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type
        if not names or not set(names) <= set(MARGIN_LOSSES):
            raise InputError(
                f"`loss_type={self.loss_type!r}` is not supported: χPO needs a loss of the margin "
                f"between whole answers. Use one of {', '.join(map(repr, MARGIN_LOSSES))}."
            )
        if not 0 <= self.label_smoothing < 0.5:
            raise InputError(f"`label_smoothing` is {self.label_smoothing}. Keep it in [0, 0.5).")
        if self.label_smoothing and "hinge" in names:
            raise InputError("`label_smoothing` has no meaning for the hinge loss. Leave it at 0.")
        super().__post_init__()


def link_of(config: ChiPOConfig) -> Link:
    """The link that a configuration describes."""
    overflow = cast(Overflow, config.overflow)
    return Link(
        config.beta, config.alpha, config.gamma, overflow, config.reward_range, config.margin_clip
    )
