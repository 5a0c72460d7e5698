"""A Hugging Face sequence classifier as a reward. Torch is imported only when one is made."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.validate import check_choice

from .comparisons import Prompt, prompt_text
from .limits import check_sizes

if TYPE_CHECKING:
    from offprints.shared.lm.classifier import Encoded

Frame = Literal["auto", "chat", "pair", "plain", "response"]
Dtype = Literal["float32", "bfloat16", "float16"]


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
        max_length: A text with more tokens loses its beginning. By default, the model's limit.
        batch_size: The most texts that run at once.
        dtype: For a model that is given by name: `"float32"` by default; half precision makes ties.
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
        check_sizes(batch_size=batch_size, max_length=max_length)
        require_extra("transformers", package="rm-contrast", extra="hf")
        from offprints.shared.lm.classifier import Classifier

        from . import load

        source, self.name = model, load.name_of(model)
        self._tokenizer = load.tokenizer_for(source, tokenizer, trust_remote_code)
        if not hasattr(source, "config"):
            options = {"dtype": dtype or "float32", "trust_remote_code": trust_remote_code}
            model = load.load_classifier(self.name, self._tokenizer, **options)
        elif dtype or model.can_generate():
            raise InputError(
                f"{self.name} is in memory, so it must be a sequence classifier, and keeps its "
                "dtype. Load it with AutoModelForSequenceClassification, and leave `dtype` out."
            )

        has_template = bool(self._tokenizer.chat_template)
        if frame == "chat" and not has_template:
            raise InputError(f"{self.name} has no chat template. Use another frame.")
        if frame == "auto":
            frame = "plain" if load.reads_one_text(source, model) else "pair"
            frame = "chat" if has_template else frame
        self.frame = frame

        self._classifier = Classifier(
            model, self._tokenizer, batch_size=batch_size, max_length=max_length
        )
        if label is None and len(self._classifier.labels) == 2:
            self._class_index = 1
        else:
            self._class_index = self._classifier.class_index(label)

    def __repr__(self) -> str:
        return f"RewardModel({self.name!r}, frame={self.frame!r})"

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """The reward of each response. It does not depend on what else is in the batch."""
        tokens = [self._encode(*text).tokens for text in zip(prompts, responses, strict=True)]
        logits = self._classifier.logits(tokens)
        return self._classifier.log_odds(logits, self._class_index).tolist()

    def truncated(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[bool]:
        """Whether each text is too long to be read whole."""
        return [self._encode(*text).is_truncated for text in zip(prompts, responses, strict=True)]

    def _encode(self, prompt: Prompt, response: str) -> "Encoded":
        return self._classifier.encode(
            *self._framed(prompt, response),
            add_special_tokens=self.frame != "chat",  # A chat template brings its own.
            return_token_type_ids=None if self.frame == "pair" else False,
        )

    def _framed(self, prompt: Prompt, response: str) -> tuple[str, ...]:
        """The text, or the pair of texts, that the tokenizer is given."""
        if self.frame == "chat":
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            turns = [*turns, {"role": "assistant", "content": response}]
            return (self._tokenizer.apply_chat_template(turns, tokenize=False),)
        if self.frame == "plain":
            end = self._tokenizer.eos_token or ""
            return (prompt_text(prompt) + response.removesuffix(end) + end,)
        return (prompt_text(prompt), response) if self.frame == "pair" else (response,)
