"""A Hugging Face sequence classifier as a reward. Torch is imported only when one is made."""

from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.validate import check_choice, check_counts

from ._comparisons import Prompt, prompt_text
from ._names import Dtype, Frame


@public
class RewardModel:
    """A sequence classifier, a cross-encoder, or what TRL's `RewardTrainer` saved.

    It needs the extra `hf`, and `lora` for an adapter. Call it with prompts and responses.

    Args:
        model: A model name or folder, or a model in memory, which keeps its device and dtype.
        tokenizer: Its tokenizer. A name or folder brings its own.
        frame: How a prompt and a response are put to it. `"chat"` uses the chat template, `"pair"`
            gives two texts, `"plain"` joins them and adds the end token as `RewardTrainer` does,
            and `"response"` leaves the prompt out. `"auto"` is `"chat"` if there is a template,
            or else `"plain"` for a decoder or `RewardTrainer`'s output, or else `"pair"`.
        label: For a model with several classes, the one whose log-odds are the reward. Of two, it
            is the second by default.
        max_length: Tokens beyond this are cut off. By default, the model's limit.
        batch_size: The most texts that run at once.
        dtype: For a model that is given by name: `"float32"` by default, as less makes ties.
        trust_remote_code: Run the Python code that comes with a named model.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        frame: Frame = "auto",
        label: str | None = None,
        max_length: int | None = None,
        batch_size: int = 16,
        dtype: Dtype | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        check_choice("frame", frame, Frame)
        check_choice("dtype", dtype or "float32", Dtype)
        check_counts(batch_size=batch_size)
        if max_length is not None:
            check_counts(max_length=max_length)
        require_extra("transformers", package="rm-contrast", extra="hf")
        from . import _pretrained
        from ._batches import Batcher

        source, self.name = model, _pretrained.name_of(model)
        self._tokenizer = _pretrained.tokenizer_for(source, tokenizer, trust_remote_code)
        if not hasattr(source, "config"):
            options = {"dtype": dtype or "float32", "trust_remote_code": trust_remote_code}
            model = _pretrained.load_classifier(self.name, self._tokenizer, **options)
        elif dtype or model.can_generate():
            raise InputError(
                f"{self.name} is in memory, so it must be a sequence classifier, and keeps its "
                "dtype. Load it with AutoModelForSequenceClassification, and leave `dtype` out."
            )

        has_template = bool(self._tokenizer.chat_template)
        if frame == "chat" and not has_template:
            raise InputError(f"{self.name} has no chat template. Use another frame.")
        if frame == "auto":
            frame = "plain" if _pretrained.reads_one_text(source, model) else "pair"
            frame = "chat" if has_template else frame
        self.frame = frame

        limit = _pretrained.longest_input(model, self._tokenizer)
        if max_length and limit and max_length > limit:
            raise InputError(f"`max_length` is {max_length}. {self.name} reads at most {limit}.")
        self._max_length = max_length or limit
        self._column = _column_of(label, model.config, self.name)
        self._is_softmax = model.config.problem_type in (None, "single_label_classification")
        self._run = Batcher(model, batch_size)

    def __repr__(self) -> str:
        return f"RewardModel({self.name!r}, frame={self.frame!r})"

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """The reward of each response. It does not depend on what else is in the batch."""
        logits = self._run(
            [self._encode(*text)[0] for text in zip(prompts, responses, strict=True)]
        )
        rewards = logits[:, self._column]
        others = [column for column in range(logits.shape[1]) if column != self._column]
        if others and self._is_softmax:  # Probabilities would saturate, and make ties.
            rewards = rewards - logits[:, others].logsumexp(dim=1)
        return rewards.tolist()

    def truncated(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[bool]:
        """Whether each text is too long to be read whole."""
        return [self._encode(*text)[1] for text in zip(prompts, responses, strict=True)]

    def _encode(self, prompt: Prompt, response: str) -> tuple[dict[str, list[int]], bool]:
        texts = self._framed(prompt, response)
        options = {
            "add_special_tokens": self.frame != "chat",  # A template brings its own.
            "return_attention_mask": True,
            "return_token_type_ids": None if self.frame == "pair" else False,
            "verbose": False,
        }
        tokens = self._tokenizer(*texts, **options)
        if self._max_length is None or len(tokens["input_ids"]) <= self._max_length:
            return dict(tokens), False
        cut = self._tokenizer(*texts, truncation=True, max_length=self._max_length, **options)
        return dict(cut), True

    def _framed(self, prompt: Prompt, response: str) -> tuple[str, ...]:
        if self.frame == "chat":
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            turns = [*turns, {"role": "assistant", "content": response}]
            return (self._tokenizer.apply_chat_template(turns, tokenize=False),)
        if self.frame == "plain":
            end = self._tokenizer.eos_token or ""
            return (prompt_text(prompt) + response.removesuffix(end) + end,)
        return (prompt_text(prompt), response) if self.frame == "pair" else (response,)


def _column_of(label: str | None, config: Any, name: str) -> int:
    labels = [text.lower() for _, text in sorted(config.id2label.items())]
    if label is None and len(labels) <= 2:
        return len(labels) - 1
    if label is None or label.lower() not in labels:
        raise InputError(
            f"{name} has the classes {', '.join(labels):.200}. Give the one that is the reward as "
            "its label."
        )
    return labels.index(label.lower())
