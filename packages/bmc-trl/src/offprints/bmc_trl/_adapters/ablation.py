"""Train one model with and without each half of BMC."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from offprints.shared.trainer.resume import train_resumably

from .config import BMCConfig
from .trainer import BMCTrainer


@dataclass(frozen=True)
class Arm:
    """Whether to train on the bridged pairs, and the options of `BMCConfig` that set it apart."""

    name: str
    bridged: bool
    options: Mapping[str, Any] = field(default_factory=dict)


ARMS = (
    Arm("DPO", False, {"delta": 0}),
    Arm("bridging only", True, {"delta": 0}),
    Arm("modeling only", False),
    Arm("both", True),
)


@dataclass
class Ablation:
    """The model, pairs and settings with which every arm is trained.

    Attributes:
        model: The reference. Each arm trains a copy, in the parameters that require a gradient.
        pairs: The original pairs under False, and the bridged ones under True.
        settings: Options of `BMCConfig`.
    """

    model: Any
    tokenizer: Any
    pairs: dict[bool, Dataset]
    settings: Mapping[str, Any]

    def train(self, arm: Arm) -> BMCTrainer:
        """Train a copy of the model as `arm` says, and return the trainer."""
        fixed = {"precompute_ref_log_probs": True, "save_strategy": "no"}
        with tempfile.TemporaryDirectory() as scratch:
            options: dict[str, Any] = {**self.settings, **arm.options, **fixed}
            trainer: Any = BMCTrainer(
                copy.deepcopy(self.model),
                self.model,
                BMCConfig(scratch, **options),
                train_dataset=self.pairs[arm.bridged],
                processing_class=self.tokenizer,
            )
            # The tokens and the reference's scores of them serve every later arm.
            prepared = trainer.train_dataset
            self.pairs[arm.bridged] = prepared.remove_columns(
                [name for name in ("chosen", "rejected") if name in prepared.column_names]
            )
            try:
                train_resumably(trainer, arm.name)
            except KeyboardInterrupt:
                raise KeyboardInterrupt from None  # Drop the advice to resume: nothing is kept.
        return trainer
