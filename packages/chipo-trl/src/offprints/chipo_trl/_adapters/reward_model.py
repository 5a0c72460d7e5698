"""A sequence classifier as the judge of a policy's answers."""

from collections.abc import Sequence
from typing import Any

from offprints.shared import lm
from offprints.shared.lm.classifier import Classifier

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
        self.key = (label, lm.source_key(name))
        self._tokenizer = lm.load_tokenizer(name, **options)
        self._classifier = Classifier(model.to(lm.best_device()), self._tokenizer)
        self._column = self._classifier.class_index(label)

    def __call__(self, prompts: Sequence[str | Messages], answers: Sequence[str]) -> list[float]:
        """The reward of each answer. A text too long for the model loses its beginning."""
        classifier, is_plain = self._classifier, not self._tokenizer.chat_template
        texts = [
            classifier.encode(self._join(prompt, answer), add_special_tokens=is_plain).tokens
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        logits = classifier.logits(texts)
        scores = classifier.probabilities(logits) if len(classifier.labels) > 1 else logits
        return scores[:, self._column].tolist()

    def _join(self, prompt: str | Messages, answer: str) -> str:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [*turns, {"role": "assistant", "content": answer}]
        if self._tokenizer.chat_template:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False))
        return ("" if isinstance(prompt, str) else "\n").join(turn["content"] for turn in turns)
