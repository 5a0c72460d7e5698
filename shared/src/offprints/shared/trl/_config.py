"""The options that every trainer on pairs adds to TRL's, and those of TRL's that it refuses."""

import os
from dataclasses import dataclass, field
from typing import Literal

from trl import DPOConfig

from ..errors import InputError

# Option -> (the value that switches it off, why no other is honoured).
_REFUSED = {
    "f_divergence_type": ("reverse_kl", "the method brings its own regulariser"),
    "ld_alpha": (None, "the method needs the log-probability of the whole answer"),
    "use_weighting": (False, "WPO's weights are not implemented"),
    "use_liger_kernel": (False, "Liger replaces the head that the fast path uses"),
    "padding_free": (False, "`fast_path=True` is what removes padding"),
    "label_smoothing_factor": (0.0, "it smooths tokens; `label_smoothing` smooths preferences"),
    "deepspeed": (None, "DeepSpeed is untested; use DDP or FSDP2"),
}


@dataclass
class PairConfig(DPOConfig):
    """TRL's `DPOConfig`, with a fast path and a rule for bad rows."""

    fast_path: Literal["auto", True, False] = field(
        default="auto",
        metadata={
            "help": "True applies the head at completion positions only, drops padding and "
            "computes each prompt once. 'auto' does that on a CPU, and only the first elsewhere. "
            "False computes full logits on padded rows."
        },
    )
    drop_bad_rows: bool = field(
        default=False,
        metadata={
            "help": "Leave out, with a warning, rows that cannot be trained on (an empty answer, "
            "a prompt that fills `max_length`). By default the first one is an error."
        },
    )

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the policy with a reference."""
        return True

    def __post_init__(self) -> None:
        if self.fast_path not in ("auto", True, False):
            raise InputError(f'`fast_path` is {self.fast_path!r}. Use "auto", True or False.')
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"`max_length` is {self.max_length}. Use 2 or more, or None.")
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise InputError(f'`truncation_mode` is {self.truncation_mode!r}. Use "keep_start".')
        for name, (off, reason) in _REFUSED.items():
            if getattr(self, name, off) != off:
                raise InputError(
                    f"`{name}={getattr(self, name)!r}` is not supported: {reason}. "
                    f"Leave it at {off!r}."
                )
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise InputError("DeepSpeed is not supported. Launch with DDP or FSDP2.")
        super().__post_init__()
        if self.activation_offloading and self.device.type == "cpu":
            raise InputError("`activation_offloading` needs a GPU to offload from. Leave it off.")
