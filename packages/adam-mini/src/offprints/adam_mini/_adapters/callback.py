"""A check that a trainer did build Adam-mini: a subclass may never call the hook that makes it."""

from typing import Any

from transformers import TrainerCallback

from offprints.shared.errors import InputError

from .._method.optimizer import AdamMini


class OptimizerCheck(TrainerCallback):
    """Stops a run that is about to start with another optimiser."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        optimizer = self._trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers.
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, AdamMini):
            raise InputError(
                f"{type(self._trainer).__name__} built {type(optimizer).__name__}, as its "
                "create_optimizer ignores optimizer_cls_and_kwargs. Build AdamMini(groups, "
                "plan=plan(self.model)) there instead."
            )
