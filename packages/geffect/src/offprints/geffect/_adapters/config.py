"""The options of unlearning, added to those of Transformers' trainer."""

import os
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_float, check_limit

from .._math.objective import OBJECTIVES, REGULARISERS, Objective
from .._method.limits import MOST_EPOCHS, MOST_IN_A_BATCH, MOST_STEPS

# Options that cannot be honoured, and why.
_REFUSED = {
    "deepspeed": "only one device and DDP are supported",
    "fsdp": "only one device and DDP are supported",
    "label_smoothing_factor": "the objective is the loss",
    "neftune_noise_alpha": "noise would part the model from its reference",
    "torch_compile": "the answer's positions are selected by a hook",
    "use_liger_kernel": "Liger replaces the head, which the losses need",
}
_LIMITS = {
    "num_train_epochs": MOST_EPOCHS,
    "max_steps": MOST_STEPS,
    "per_device_train_batch_size": MOST_IN_A_BATCH,
    "gradient_accumulation_steps": MOST_IN_A_BATCH,
}


@public
@dataclass
class UnlearningConfig(TrainingArguments):
    """`TrainingArguments` with the losses. The rate, batch, epochs and warm-up are the paper's.

    Args:
        objective: An `Objective` on the rows to forget, or its text, such as `"wga:alpha=2"`.
        regularizer: One on the rows to keep: `"gd"`, `"kl"` or `"rr"`. None trains without.
        regularizer_weight: Its $\\lambda$.
        template: How a question is put, as in `g_effect`.
        system: A system message, for the chat template.
        chat_template_kwargs: Its variables.
        disable_dropout: With dropout, the model differs from its reference before any step.
        offload: Keep the original weights, and the callback's copies, in the host's memory. That
            halves what a GPU needs, and is slower. By default, it is done where a GPU is short.
    """

    objective: Any = "wga"
    regularizer: Any = "kl"
    regularizer_weight: float = 1.0
    template: str = "auto"
    disable_dropout: bool = True
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    offload: bool | None = None

    learning_rate: float = 1e-5
    per_device_train_batch_size: int = 16
    num_train_epochs: float = 5.0
    warmup_steps: float = 0.2
    seed: int = 0
    dataloader_pin_memory: bool = False  # The loader carries only the rows' numbers.

    def __post_init__(self) -> None:
        self.objective = _parse_objective(self.objective, OBJECTIVES, "objective")
        if self.regularizer is not None:
            self.regularizer = _parse_objective(self.regularizer, REGULARISERS, "regularizer")
        check_float("regularizer_weight", self.regularizer_weight, least=0)
        if self.regularizer is None and self.regularizer_weight != 1:
            raise InputError("There is a `regularizer_weight`, but no regularizer. Leave it out.")
        for name, most in _LIMITS.items():
            check_limit(f"`{name}`", getattr(self, name), most)
        for name, reason in _REFUSED.items():
            if getattr(self, name, None):
                raise InputError(f"`{name}` is not supported: {reason}. Leave it out.")
        for name in ("DEEPSPEED", "FSDP"):
            if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
                raise InputError(f"{name} is not supported. Launch on one device, or with DDP.")
        super().__post_init__()

    def to_dict(self) -> dict[str, Any]:
        """The options for loggers, with the losses as text."""
        regularizer = self.regularizer and str(self.regularizer)
        return super().to_dict() | {"objective": str(self.objective), "regularizer": regularizer}


def _parse_objective(given: Objective | str, names: tuple[str, ...], role: str) -> Objective:
    objective = Objective.of(given)
    if objective.name not in names:
        raise InputError(f"{objective.name} cannot be the {role}. Use {', '.join(names)}.")
    return objective
