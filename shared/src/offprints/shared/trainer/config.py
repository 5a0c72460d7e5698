"""The options that a trainer on pairs adds to TRL's, and the options and inputs it refuses."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import trl
from trl import DPOConfig

from ..errors import InputError
from ..validate import check_float, check_int
from .activations import is_checkpointing_open
from .losses import LOSSES, SMOOTHED

# Option -> (the value that switches it off, why no other is honoured).
_REFUSED = {
    "f_divergence_type": ("reverse_kl", "the method itself turns log-ratios into rewards"),
    "label_smoothing_factor": (0.0, "it smooths tokens; `label_smoothing` smooths preferences"),
}


@dataclass
class PairConfig(DPOConfig):
    """TRL's `DPOConfig`, with a fast path, a budget for drift and a rule for bad rows."""

    # Losses that the method has besides TRL's, and whether each takes `label_smoothing`.
    own_losses: ClassVar[dict[str, bool]] = {}
    is_checkpointing_open = False  # No option: it records that the user left TRL's default.

    fast_path: Literal["auto", True, False, "true", "false"] = field(
        default="auto",
        metadata={
            "help": "True applies the head at completion positions only, drops padding and "
            "computes each prompt once, and so does 'auto'. "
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
    max_kl: float | None = field(
        default=None,
        metadata={
            "help": "Stop when the sampled KL to the reference passes this many nats an answer, "
            "and keep the last weights within it. 'inf' only logs the KL."
        },
    )
    kl_steps: int | None = field(
        default=None,
        metadata={"help": "Steps between checks of the KL. By default they cost under a tenth."},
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
        words: dict[str, Any] = {"true": True, "false": False}  # As a command line gives them.
        self.fast_path = words.get(str(self.fast_path).lower(), self.fast_path)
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
        self._check_losses()
        self._check_budget()
        self.is_checkpointing_open = is_checkpointing_open(self)
        super().__post_init__()
        if self.activation_offloading and self.device.type == "cpu":
            raise InputError("`activation_offloading` needs a GPU to offload from. Leave it off.")

    @property
    def loss_names(self) -> list[str]:
        """`loss_type` as a list."""
        return [self.loss_type] if isinstance(self.loss_type, str) else list(self.loss_type or ())

    def _check_losses(self) -> None:
        known = [*LOSSES, "sft", *self.own_losses]
        if "aot" in self.loss_names:
            raise InputError(
                "`loss_type='aot'` sorts the policy's and the reference's log-probabilities apart, "
                "which leaves no reward for the method to shape. Use 'aot_unpaired'."
            )
        if not self.loss_names or not set(self.loss_names) <= set(known):
            raise InputError(
                f"`loss_type={self.loss_type!r}` is not supported. Use any of {', '.join(known)}."
            )
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_names):
            raise InputError(f"`loss_weights` needs one number for each of {self.loss_names}.")
        for weight in self.loss_weights or ():
            check_float("loss_weights", weight)
        if self.loss_weights and (min(self.loss_weights) < 0 or not any(self.loss_weights)):
            raise InputError(
                f"`loss_weights` is {self.loss_weights}. Give none below 0, and one above."
            )
        check_float("label_smoothing", self.label_smoothing, least=0, below=0.5)
        smoothed = [*SMOOTHED, *(name for name, takes in self.own_losses.items() if takes)]
        if self.label_smoothing and not set(self.loss_names) & set(smoothed):
            raise InputError(
                f"`label_smoothing` has no meaning for `loss_type={self.loss_type!r}`, only for "
                f"{', '.join(smoothed)}. Leave it at 0."
            )

    def _check_budget(self) -> None:
        if self.max_kl is None:
            if self.kl_steps is not None:
                raise InputError("`kl_steps` has no effect without `max_kl`. Leave it out.")
            return
        if self.max_kl != math.inf:
            check_float("max_kl", self.max_kl, above=0)
        if self.kl_steps is not None:
            check_int("kl_steps", self.kl_steps)
        reasons = {
            "sync_ref_model": "moves the reference that the KL is measured against",
            "precompute_ref_log_probs": "frees the reference, which must score new samples",
            "load_best_model_at_end": "may choose weights beyond the budget",
        }
        for name, reason in reasons.items():
            if getattr(self, name):
                raise InputError(f"`{name}` {reason}. Leave it out, or `max_kl`.")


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


def refuse_changed_base(model: Any, peft_config: Any) -> None:
    """Refuse an adapter whose initialisation changes the base weights, if TRL mishandles that.

    Before 1.21 it takes the changed base for the reference, or changes the base a second time.
    """
    if tuple(map(int, trl.__version__.split(".")[:2])) >= (1, 21):
        return
    for adapter in (peft_config, *getattr(model, "peft_config", {}).values()):
        init = str(getattr(adapter, "init_lora_weights", ""))
        if init.lower().startswith(("pissa", "olora", "corda", "astra", "loftq", "lora_ga")):
            raise InputError(
                f"With `init_lora_weights={init!r}`, TRL {trl.__version__} trains against the "
                "wrong reference. Upgrade it to 1.21, or pass a `ref_model`."
            )


def refuse_parallelism(accelerator: Any, gpus_in_process: int) -> None:
    """Refuse any way of using several devices but DDP, FSDP2 and DeepSpeed."""
    if gpus_in_process > 1:
        raise InputError(
            "DataParallel (several GPUs in one process) is not supported. Use `accelerate launch`, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if getattr(accelerator.state, "fsdp_plugin", None) is not None and not accelerator.is_fsdp2:
        raise InputError("FSDP1 flattens the LM head into other weights. Set `fsdp_version: 2`.")
    for name in ("tp_size", "cp_size", "sp_size"):
        if getattr(accelerator.parallelism_config, name, 1) > 1:
            raise InputError(f"`{name}` above 1 is not supported. Use DDP or FSDP2.")
