"""Mix-CPT's options, added to TRL's."""

import os
from dataclasses import dataclass, field
from typing import Any, cast

from trl import SFTConfig

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.trainer.activations import is_checkpointing_open

from .._math.loss import Direction, Objective

# Option -> (the value that switches it off, why no other is honoured).
_REFUSED = {
    "loss_type": ("nll", "the loss is Mix-CPT's, and it is always chunked"),
    "label_smoothing_factor": (0.0, "the teacher is what smooths the labels"),
    "use_liger_kernel": (False, "Liger replaces the head, which the loss needs"),
    "deepspeed": (None, "DeepSpeed is untested; use DDP or FSDP2"),
}


@public
@dataclass
class MixCPTConfig(SFTConfig):
    """TRL's `SFTConfig`, with the parameters of `mixcpt_loss` and a cache for the teacher.

    Args:
        alpha: The weight of next-token prediction. One is plain training, and needs no teacher.
        kl_direction: `"reverse"` or `"forward"`.
        temperature: That of the distillation.
        swap: False distils from the teacher as it is.
        teacher_cache: A folder for the teacher's last hidden states. In later epochs and later
            runs on the same text, only its head is computed.
        disable_dropout: By default dropout is off if there is a teacher, which has none either.
        system: A system message, for each conversation that has none.
        chat_template_kwargs: Variables for the chat template. A row's column of this name wins.
            `date`, as in "2026-01-31", is the day that it prints, which is otherwise fixed.
    """

    is_checkpointing_open = False  # No option: it records that the user left TRL's default.

    alpha: float = field(
        default=0.5, metadata={"help": "Weight of next-token prediction; 1 is plain training."}
    )
    kl_direction: str = field(
        default="reverse", metadata={"help": "The divergence's direction: reverse or forward."}
    )
    temperature: float = field(default=1.0, metadata={"help": "Temperature of the distillation."})
    swap: bool = field(
        default=True, metadata={"help": "Swap the teacher's best guess with the true token."}
    )
    teacher_cache: str | None = field(
        default=None, metadata={"help": "A folder for the teacher's last hidden states."}
    )
    disable_dropout: bool | None = field(
        default=None, metadata={"help": "By default dropout is off if alpha is below 1."}
    )
    system: str | None = field(
        default=None, metadata={"help": "A system message, for each conversation that has none."}
    )
    chat_template_kwargs: dict[str, Any] | None = field(
        default=None, metadata={"help": "Variables for the chat template."}
    )
    loss_type: str = field(default="nll", metadata={"help": "Only nll is supported."})

    def __post_init__(self) -> None:
        objective_of(self)
        if self.disable_dropout is None:
            self.disable_dropout = self.alpha < 1
        if self.teacher_cache is not None:
            self.teacher_cache = os.fspath(self.teacher_cache)
        for name, (off, reason) in _REFUSED.items():
            if (value := getattr(self, name)) != off:
                raise InputError(f"`{name}={value!r}` is not supported: {reason}. Leave it out.")
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise InputError("DeepSpeed is not supported. Launch with DDP or FSDP2.")
        self.is_checkpointing_open = is_checkpointing_open(self)
        super().__post_init__()


def objective_of(config: MixCPTConfig) -> Objective:
    """The loss that a configuration describes."""
    direction = cast(Direction, config.kl_direction)
    return Objective(config.alpha, direction, config.temperature, config.swap)
