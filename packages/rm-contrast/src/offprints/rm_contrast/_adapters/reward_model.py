"""A Hugging Face sequence classifier as a reward. Torch is imported only when one is made."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.lm.chat import as_turns
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.validate import check_choice

from .comparisons import Prompt, prompt_text
from .limits import check_sizes

if TYPE_CHECKING:
    from offprints.shared.lm.classifier import Encoded

Frame = Literal["auto", "chat", "pair", "plain", "response"]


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
        system: A system message, for each prompt that has none. It needs the frame `"chat"`.
        chat_template_kwargs: Variables for the chat template.
        device: Such as cpu, cuda:1, or auto for all cards. By default the accelerator, if any.
        dtype: `"float32"` by default, on a GPU too: in half precision close rewards tie or swap.
        trust_remote_code: Run the Python code that comes with a named model.
        ignore_size: Load a named model even if it seems too large for the device.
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
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | None = None,
        dtype: Dtype | None = None,
        trust_remote_code: bool = False,
        ignore_size: bool = False,
    ) -> None:
        check_choice("frame", frame, Frame)
        check_sizes(batch_size=batch_size, max_length=max_length)
        require_extra("transformers", package="rm-contrast", extra="hf")
        from offprints.shared.lm.classifier import Classifier
        from offprints.shared.lm.prompts import ChatTemplate

        from . import load

        source, self.name = model, load.name_of(model)
        loading = LoadOptions(
            device=device,
            dtype=dtype if hasattr(source, "config") else dtype or "float32",
            trust_remote_code=trust_remote_code,
            ignore_size=ignore_size,
        )
        checkpoint, self._tokenizer = load.open_model(source, tokenizer, loading, "classifier")
        if checkpoint:
            checkpoint.check_memory()
            model = checkpoint.load()
        elif model.can_generate():
            raise InputError(
                f"{self.name} is in memory, so it must be a sequence classifier. Load it with "
                "AutoModelForSequenceClassification."
            )

        has_template = bool(self._tokenizer.chat_template)
        if frame == "chat" and not has_template:
            raise InputError(f"{self.name} has no chat template. Use another frame.")
        if frame == "auto":
            frame = "plain" if load.reads_one_text(source, model) else "pair"
            frame = "chat" if has_template else frame
        self.frame, self._template = frame, None
        if frame == "chat":
            self._template = ChatTemplate(
                self._tokenizer, system=system, chat_template_kwargs=chat_template_kwargs
            )
        elif system is not None or chat_template_kwargs:
            raise InputError(
                f"`system` and `chat_template_kwargs` are for the frame 'chat', and {self.name} "
                f"has the frame {frame!r}. Leave them out."
            )
        self._about = self._template.about() if self._template else None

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
        if self._template:
            turns = [*as_turns(prompt), {"role": "assistant", "content": response}]
            return (self._template.conversation(turns),)
        if self.frame == "plain":
            end = self._tokenizer.eos_token or ""
            return (prompt_text(prompt) + response.removesuffix(end) + end,)
        return (prompt_text(prompt), response) if self.frame == "pair" else (response,)
