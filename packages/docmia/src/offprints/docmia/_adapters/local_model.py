"""How each family of Hugging Face models is asked a question, and what it answers."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import GenerationConfig

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key
from offprints.shared.lm import ChatTemplate, eos_token_ids, forward_accepts, max_positions
from offprints.shared.torch_utils import eval_mode

from .cache import tensors_key
from .documents import Document, Question

Tokens = tuple[int, ...]

_DONUT_PROMPT = "<s_docvqa><s_question>{question}</s_question><s_answer>"
_ANSWER_PLACEHOLDER = "\ue000"  # A private-use character, to find the answer in a chat template.


@dataclass(frozen=True)
class Example:
    """One question, as the model takes it.

    Attributes:
        inputs: The image's tensors, and whatever else the processor gives.
        prompt: The tokens that the decoder sees before the answer.
        target: The answer's tokens, with the end token.
        references: The answers that count as right.
    """

    inputs: dict[str, Tensor]
    prompt: Tokens
    target: Tokens
    references: Sequence[str]

    @cached_property
    def picture_key(self) -> str:
        """A hash of the image as the model sees it, and so of the processor's settings too."""
        return tensors_key(self.inputs)

    @cached_property
    def key(self) -> str:
        """A hash of the image and the prompt."""
        return content_key(self.picture_key, self.prompt)


class DocQAModel:
    """A model and its processor: a chat model such as SmolVLM, or Donut, or Pix2Struct.

    Attributes:
        template: A chat model's, which is its processor's.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        prompt: str | None,
        max_new_tokens: int,
        *,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = _without_peft_wrapper(model)
        self.is_chat = not self.model.config.is_encoder_decoder
        self.family = "chat" if self.is_chat else self.model.config.model_type
        _check_family(self.family, processor)
        self._processor, self.tokenizer = processor, processor.tokenizer
        self.template = None
        if self.is_chat:
            renderer = copy.copy(self.tokenizer)
            renderer.chat_template = processor.chat_template
            self.template = ChatTemplate(
                renderer, system=system, chat_template_kwargs=chat_template_kwargs, model=self.model
            )
        elif system is not None or chat_template_kwargs:
            raise InputError(
                f"{self.family} has no chat template. Leave out `system` and "
                "`chat_template_kwargs`."
            )
        is_donut = self.family == "vision-encoder-decoder"
        self._prompt = prompt or (_DONUT_PROMPT if is_donut else "{question}")
        self.max_new_tokens = max_new_tokens
        self.pixels_name = "flattened_patches" if self.family == "pix2struct" else "pixel_values"

        added = self.tokenizer.get_added_vocab()
        self._answer_end_tag = (
            (added["</s_answer>"],) if is_donut and "</s_answer>" in added else ()
        )
        self._control_tokens = {
            *self.tokenizer.all_special_tokens,
            *(x for x in added if x[0] == "<"),
        }
        self.eos_ids = sorted({*eos_token_ids(self.model, self.tokenizer), *self._answer_end_tag})

    def encode(self, document: Document) -> list[Example]:
        """A document's questions as model inputs. Nothing is truncated: a long one is refused."""
        picture = document.picture()
        try:
            return [self._example(picture, question) for question in document.questions]
        except InputError as error:
            raise InputError(f"{document.name}: {error}") from error

    def answer_tokens(self, answer: str) -> Tokens:
        """The tokens that the model is trained to write for this answer, with the end token."""
        if not self.is_chat:
            return (*self._tokens(answer), *self._answer_end_tag, self.tokenizer.eos_token_id)
        asked, whole = self._chat("?"), self._chat("?", _ANSWER_PLACEHOLDER)
        before, after = whole.split(_ANSWER_PLACEHOLDER)
        gap = before.removeprefix(asked) if before.startswith(asked) else ""
        ending = self._tokens(after)
        cut = next((i + 1 for i, token in enumerate(ending) if token in self.eos_ids), 0)
        return (*self._tokens(gap + answer), *(ending[:cut] or [self.tokenizer.eos_token_id]))

    def strip_control_tokens(self, text: str) -> str:
        """The text, with a space for each of this model's special tokens."""
        for token in sorted(self._control_tokens):
            text = text.replace(token, " ")
        return text

    def text(self, tokens: Sequence[int]) -> str:
        """Decode an answer, up to its end token."""
        end = next((i for i, token in enumerate(tokens) if token in self.eos_ids), None)
        return self.tokenizer.decode(
            list(tokens[:end]), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def arguments(self, example: Example, answer: Tokens = ()) -> dict[str, Tensor]:
        """The model's keyword arguments for the prompt, followed by a prefix of an answer."""
        ids = torch.tensor([example.prompt + answer], device=self.model.device)
        inputs = {
            name: value.to(ids.device, self.model.dtype if value.is_floating_point() else None)
            for name, value in example.inputs.items()
        }
        if not self.is_chat:
            return inputs | {"decoder_input_ids": ids}
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)))
        return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def logits(self, example: Example) -> Tensor:
        """The teacher-forced logits of the answer's tokens, shape `(tokens, vocabulary)`."""
        arguments = self.arguments(example, example.target[:-1])
        count, options = len(example.target), {"use_cache": False}
        if forward_accepts(self.model, "logits_to_keep"):  # A page can be thousands of tokens.
            return self.model(**arguments, **options, logits_to_keep=count).logits[0]
        return self.model(**arguments, **options).logits[0, -count:]

    @torch.no_grad()
    def generate(self, example: Example) -> Tokens:
        """The greedy answer. Any sampling or penalty that the model ships with is set aside."""
        shipped = self.model.generation_config
        self.model.generation_config = GenerationConfig(
            max_new_tokens=self.max_new_tokens,
            eos_token_id=self.eos_ids,
            pad_token_id=self.eos_ids[0],
            decoder_start_token_id=None if self.is_chat else example.prompt[0],
            use_cache=True,
        )
        try:
            with eval_mode(self.model):
                tokens = self.model.generate(**self.arguments(example))
        finally:
            self.model.generation_config = shipped
        return tuple(tokens[0, len(example.prompt) :].tolist())

    def _example(self, picture: Image.Image, question: Question) -> Example:
        named = f"the question {question.text!r:.60}"
        for text in (question.text, question.answers[0]):
            if found := [token for token in self._control_tokens if token in text]:
                raise InputError(f"{named} or its answer holds the token {min(found)}. Remove it.")
        inputs, prompt = self._encode_prompt(
            picture, self._prompt.replace("{question}", question.text)
        )
        target = self.answer_tokens(question.answers[0])
        if len(target) > self.max_new_tokens:
            raise InputError(
                f"the answer to {named} has {len(target)} tokens. Raise `max_new_tokens` to that."
            )
        if (limit := max_positions(self.model)) and len(prompt) + self.max_new_tokens > limit:
            raise InputError(
                f"{named} takes {len(prompt)} of the model's {limit} positions, and its answer may "
                f"take {self.max_new_tokens}. Shorten it, or lower `max_new_tokens`."
            )
        return Example(inputs, prompt, target, question.answers)

    def _encode_prompt(self, picture: Image.Image, text: str) -> tuple[dict[str, Tensor], Tokens]:
        if self.is_chat:
            chat, start = self._chat(text), self.tokenizer.bos_token
            lacks_start = not (start and chat.startswith(start))
            inputs = self._processor(
                images=[picture], text=chat, add_special_tokens=lacks_start, return_tensors="pt"
            )
            inputs.pop("attention_mask", None)
            prompt = tuple(inputs.pop("input_ids")[0].tolist())
            return dict(inputs), prompt
        if self.family == "pix2struct":  # The question is drawn above the page.
            count = self._processor.image_processor.max_patches  # Or the processor sets its own.
            inputs = self._processor(picture, text, max_patches=count, return_tensors="pt")
            return dict(inputs), (self.model.config.text_config.decoder_start_token_id,)
        inputs = self._processor.image_processor(picture, return_tensors="pt")
        return dict(inputs), self._tokens(text)

    def _chat(self, question: str, answer: str | None = None) -> str:
        turns = [{"role": "user", "content": [{"type": "image"}, _text_part(question)]}]
        assert self.template is not None
        if answer is None:
            return self.template.prompt(turns)
        turns.append({"role": "assistant", "content": [_text_part(answer)]})
        return self.template.conversation(turns)

    def _tokens(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _without_peft_wrapper(model: Any) -> Any:
    """The Transformers model in a PEFT one. Its adapters are among its own layers."""
    if not hasattr(model, "generation_config"):
        raise InputError(f"The model is a {type(model).__name__}. Give an image-to-text model.")
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("Learnt prompts are not supported. Of PEFT's adapters, use LoRA.")
    return model.get_base_model()


def _check_family(family: str, processor: Any) -> None:
    if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise InputError(
            f"The processor is a {type(processor).__name__}. Give one for both images and text, "
            "from AutoProcessor."
        )
    if family not in ("chat", "vision-encoder-decoder", "pix2struct"):
        raise InputError(f"{family} is not supported. Use a chat model, Donut or Pix2Struct.")
    if family == "chat" and not getattr(processor, "chat_template", None):
        raise InputError("The processor has no chat template. Set the one used in training.")
    if family == "pix2struct" and not processor.image_processor.is_vqa:
        raise InputError("This Pix2Struct processor draws no question. Use one with is_vqa=True.")
