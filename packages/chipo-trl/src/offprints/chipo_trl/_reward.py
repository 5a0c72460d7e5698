"""A sequence classifier as the judge of a policy's answers."""

from collections.abc import Sequence
from typing import Any

import torch

from offprints.shared import lm
from offprints.shared.errors import InputError

Messages = list[dict[str, Any]]


class RewardModel:
    """A sequence classifier that scores answers.

    Args:
        name: A model name or folder.
        label: For a model with several classes, the one whose probability is the reward. The
            reward of a model with one output is that output.
    """

    def __init__(self, name: str, *, label: str | None = None, **options: Any) -> None:
        model: Any = lm.load_classifier(name, **options)
        self.key = (name, label, lm.files_stamp(name))
        labels = [text.lower() for _, text in sorted(model.config.id2label.items())]
        if (len(labels) > 1 or label) and (label or "").lower() not in labels:
            raise InputError(
                f"{name} has the classes {', '.join(labels)}. Give the one that is the reward as "
                "its label."
            )
        self._column = labels.index(label.lower()) if label else 0
        self._tokenizer = lm.load_tokenizer(name, **options)
        if getattr(model.config, "pad_token_id", None) is None:
            model.config.pad_token_id = self._tokenizer.pad_token_id
        self._model = model.to(lm.best_device())

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str | Messages], answers: Sequence[str]) -> list[float]:
        """The reward of each answer. A text too long for the model loses its beginning."""
        texts = [self._join(*turn) for turn in zip(prompts, answers, strict=True)]
        self._tokenizer.truncation_side = "left"
        rewards = []
        for start in range(0, len(texts), 16):
            batch = self._tokenizer(
                texts[start : start + 16],
                add_special_tokens=not self._tokenizer.chat_template,
                padding=True,
                padding_side="right",
                truncation=True,
                return_tensors="pt",
            )
            logits = self._model(**batch.to(self._model.device)).logits.float()
            scores = logits.softmax(dim=-1) if logits.shape[-1] > 1 else logits
            rewards += scores[:, self._column].tolist()
        return rewards

    def _join(self, prompt: str | Messages, answer: str) -> str:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [*turns, {"role": "assistant", "content": answer}]
        if self._tokenizer.chat_template:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False))
        return ("" if isinstance(prompt, str) else "\n").join(turn["content"] for turn in turns)
