"""Mix-CPT's options, added to TRL's."""

import os
from dataclasses import dataclass, field
from typing import Any, cast

from trl import SFTConfig

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.trainer.activations import is_checkpointing_open
from offprints.shared.validate import check_float

from .._math.loss import Direction, Objective

GENERAL_WEIGHT, GENERAL_DIRECTION = 4.0, "forward"  # The defaults of the loss by source.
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
    """TRL's `SFTConfig`, with a choice of loss and a cache for the teacher.

    By default the loss is chosen by source: next-token prediction on documents, and the divergence
    from the teacher on rows whose `source` is "general", "instructions" or "preferences". Without
    such rows, or with `alpha` or `swap`, every token gets both terms, as in `mixcpt_loss`.

    Args:
        general_weight: The weight of a general token's divergence, in the loss by source: 4.
        alpha: The weight of next-token prediction where every token gets both terms: 0.5. One is
            plain training, and needs no teacher.
        kl_direction: `"reverse"` or `"forward"`. By default it is forward in the loss by source,
            and otherwise reverse.
        temperature: That of the distillation.
        swap: True is the paper's loss, which swaps the teacher's best guess with the true token.
        teacher_cache: A folder for the teacher's last hidden states. In later epochs and later
            runs on the same text, only its head is computed.
        disable_dropout: By default dropout is off if there is a teacher, which has none either.
        system: A system message, for each conversation that has none.
        chat_template_kwargs: Variables for the chat template. A row's column of this name wins.
            `date`, as in "2026-01-31", is the day that it prints, which is otherwise fixed.
    """

    is_checkpointing_open = False  # No option: it records that the user left TRL's default.

    general_weight: float | None = field(
        default=None, metadata={"help": "Weight of the divergence on general rows: 4 by default."}
    )
    alpha: float | None = field(
        default=None, metadata={"help": "Give every token both terms; 1 is plain training."}
    )
    kl_direction: str | None = field(
        default=None,
        metadata={"help": "By default forward in the loss by source, and otherwise reverse."},
    )
    temperature: float = field(default=1.0, metadata={"help": "Temperature of the distillation."})
    swap: bool = field(
        default=False, metadata={"help": "Use the paper's loss, with the logit swap."}
    )
    teacher_cache: str | None = field(
        default=None, metadata={"help": "A folder for the teacher's last hidden states."}
    )
    disable_dropout: bool | None = field(
        default=None, metadata={"help": "By default dropout is off if there is a teacher."}
    )
    system: str | None = field(
        default=None, metadata={"help": "A system message, for each conversation that has none."}
    )
    chat_template_kwargs: dict[str, Any] | None = field(
        default=None, metadata={"help": "Variables for the chat template."}
    )
    loss_type: str = field(default="nll", metadata={"help": "Only nll is supported."})

    def __post_init__(self) -> None:
        objective_of(self, by_source=False)
        if self.general_weight is not None:
            check_float("general_weight", self.general_weight, above=0)
            if self.alpha is not None or self.swap:
                raise InputError(
                    "`general_weight` is for the loss by source, and `alpha` and `swap` for the "
                    "loss on every token. Keep one."
                )
        if self.max_length is not None and self.truncation_mode != "keep_start":
            raise InputError("Long rows are split, never truncated. Leave `truncation_mode` out.")
        if self.disable_dropout is None:
            self.disable_dropout = self.alpha != 1
        if self.teacher_cache is not None:
            self.teacher_cache = os.fspath(self.teacher_cache)
        for name, (off, reason) in _REFUSED.items():
            if (value := getattr(self, name)) != off:
                raise InputError(f"`{name}={value!r}` is not supported: {reason}. Leave it out.")
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise InputError("DeepSpeed is not supported. Launch with DDP or FSDP2.")
        self.is_checkpointing_open = is_checkpointing_open(self)
        super().__post_init__()


def objective_of(config: MixCPTConfig, *, by_source: bool) -> Objective:
    """The loss of the tokens that have a teacher."""
    alpha = 0.0 if by_source else 0.5 if config.alpha is None else config.alpha
    default = GENERAL_DIRECTION if by_source else "reverse"
    direction = default if config.kl_direction is None else config.kl_direction
    return Objective(alpha, cast(Direction, direction), config.temperature, config.swap)
