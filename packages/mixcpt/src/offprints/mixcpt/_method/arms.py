"""Train a model in several ways on the same documents, and follow what each learns and forgets."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from offprints.shared import lm
from offprints.shared.trainer.hardware import machine_settings
from offprints.shared.trainer.resume import train_resumably

from .._adapters.config import MixCPTConfig
from .._adapters.scoring import EvalLossCallback, Passage
from .._adapters.trainer import MixCPTTrainer
from .frontier import BY_SOURCE, PLAIN, SWAP

MODEL = "distilbert/distilgpt2"
LOSSES = {PLAIN: {"alpha": 1.0}, SWAP: {"swap": True}, BY_SOURCE: {}}


@dataclass(frozen=True)
class Task:
    """The text, measurements and options with which every arm is trained.

    Attributes:
        documents: The text to learn.
        general: Other text, which is mixed in unless training is plain.
        texts: What is measured, by name.
        options: For the trainer's configuration.
        trained: Only weights whose names have this prefix are trained.
    """

    documents: Sequence[str]
    general: Sequence[str]
    texts: Mapping[str, Sequence[Passage]]
    options: Mapping[str, Any]
    trained: str = ""

    def run(self, name: str, *, readings: int, **options: Any) -> list[dict[str, float]]:
        """Train distilgpt2, without dropout, and measure it at the start and `readings` times."""
        model = lm.load_causal_lm(MODEL, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
        for weight_name, weight in model.named_parameters():
            weight.requires_grad_(weight_name.startswith(self.trained))
        settings = machine_settings({**self.options, **options}, model, tokens=0)
        rows = [{"text": text, "source": "domain"} for text in self.documents]
        if name != PLAIN:
            rows += [{"text": text, "source": "general"} for text in self.general]
        with tempfile.TemporaryDirectory() as scratch:
            trainer = MixCPTTrainer(
                model,
                MixCPTConfig(scratch, save_strategy="no", **settings),
                train_dataset=Dataset.from_list(rows),
                processing_class=lm.load_tokenizer(MODEL),
            )
            callback = EvalLossCallback(trainer, self.texts, readings, at_start=True)
            trainer.add_callback(callback)
            train_resumably(trainer, name)
        return callback.readings
