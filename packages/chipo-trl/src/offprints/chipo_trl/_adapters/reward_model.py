"""A sequence classifier as the judge of a policy's answers."""

from collections.abc import Sequence

from offprints.shared import lm
from offprints.shared.lm.chat import Turns, as_turns
from offprints.shared.lm.classifier import Classifier, Tokens
from offprints.shared.lm.options import LoadOptions


class RewardModel:
    """A sequence classifier that scores answers.

    Args:
        name: A model name or folder, which may hold an adapter.
        label: For a model with several classes, the one whose probability is the reward. The
            reward of a model with one output is that output.
        loading: Its device and dtype.
        reserved_bytes: What other models will take of the same device.
    """

    def __init__(
        self,
        name: str,
        *,
        label: str | None = None,
        loading: LoadOptions | None = None,
        reserved_bytes: float = 0,
    ) -> None:
        checkpoint = lm.Checkpoint(name, loading, package="chipo-trl", kind="classifier")
        needed = checkpoint.weight_bytes + reserved_bytes
        checkpoint.check_memory(needed, advice="Use smaller models, or --lora RANK")
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._template = lm.ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self.key = (label, checkpoint.key(), self._template and self._template.about())
        self._classifier = Classifier(checkpoint.load(), tokenizer)
        self._column = self._classifier.class_index(label)

    def __call__(self, prompts: Sequence[str | Turns], answers: Sequence[str]) -> list[float]:
        """The reward of each answer. A text too long for the model loses its beginning."""
        classifier = self._classifier
        texts = [self._encode(*exchange) for exchange in zip(prompts, answers, strict=True)]
        logits = classifier.logits(texts)
        scores = classifier.probabilities(logits) if len(classifier.labels) > 1 else logits
        return scores[:, self._column].tolist()

    def _encode(self, prompt: str | Turns, answer: str) -> Tokens:
        turns = [*as_turns(prompt), {"role": "assistant", "content": answer}]
        if self._template:
            text = self._template.conversation(turns)
            return self._classifier.encode(text, add_special_tokens=False).tokens
        text = ("" if isinstance(prompt, str) else "\n").join(turn["content"] for turn in turns)
        return self._classifier.encode(text).tokens
