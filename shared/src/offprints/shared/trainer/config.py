"""The options that a trainer on pairs adds to TRL's, and the options and inputs it refuses."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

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
    system: str | None = field(
        default=None, metadata={"help": "A system message, for each conversation that has none."}
    )
    chat_template_kwargs: dict[str, Any] | None = field(
        default=None,
        metadata={
            "help": "Variables for the chat template. A row's column of this name wins. `date`, "
            "as in '2026-01-31', is the day that the template prints, which is otherwise fixed."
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


def refuse_inputs(model: Any, peft_config: Any, dataset: Any) -> None:
    """Refuse what the constructor was given, before any work is spent on it."""
    adapters = [peft_config, *getattr(model, "peft_config", {}).values()]
    if any(getattr(adapter, "is_prompt_learning", False) for adapter in adapters):
        raise InputError(
            "Prompt-learning PEFT (prompt or prefix tuning) is not supported. Use LoRA."
        )
    if dataset is None:
        return  # TRL says so itself.
    row = next(iter(dataset), None)
    if row is None:
        raise InputError("train_dataset: there are no rows.")
    if isinstance(row, dict) and ("image" in row or "images" in row):
        raise InputError("Vision data (a column `image` or `images`) is not supported, only text.")


def refuse_parallelism(accelerator: Any, gpus_in_process: int) -> None:
    """Refuse any way of using several devices but DDP and FSDP2."""
    if gpus_in_process > 1:
        raise InputError(
            "DataParallel (several GPUs in one process) is not supported. Use `accelerate launch`, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if getattr(accelerator.state, "fsdp_plugin", None) is not None and not accelerator.is_fsdp2:
        raise InputError("FSDP1 is not supported. Set `fsdp_version: 2`.")
    for name in ("tp_size", "cp_size", "sp_size"):
        if getattr(accelerator.parallelism_config, name, 1) > 1:
            raise InputError(f"`{name}` above 1 is not supported. Use DDP or FSDP2.")
