"""A Hugging Face chat model under audit: its prompts, its outputs, and their gradients."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from offprints.shared import lm
from offprints.shared.errors import InputError, first_line
from offprints.shared.io.cache import content_key
from offprints.shared.validate import check_counts

from ._embeddings import Recipe
from ._gradient import frozen, output_gradients
from ._names import OnProgress
from ._prompts import edit_request, writing_request
from ._store import Store, batches

Tokens = list[int]
Request = tuple[str, str]  # A user's message, as its context and its instruction.

_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")


def model_key(model: Any) -> str:
    """A hash of the weights, the configuration and any autocast that is on."""
    config = {name: own for name, own in model.config.to_dict().items() if name not in _INCIDENTAL}
    if torch.is_autocast_enabled(kind := model.device.type):
        config["autocast"] = torch.get_autocast_dtype(kind)
    return content_key(lm.weights_digest(model), repr(sorted(config.items())))


def with_padding(tokenizer: Any) -> Any:
    """A chat model's tokenizer, or a copy that has a padding token."""
    if not tokenizer.chat_template:
        raise InputError("The tokenizer has no chat template. Use an instruction-tuned model.")
    if tokenizer.pad_token_id is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def control_tokens(tokenizer: Any) -> list[str]:
    """The strings that the tokenizer would read as markers, and not as text."""
    return [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]


class Writer:
    """A model and a recipe. Whatever it computes goes through the store."""

    def __init__(
        self, model: Any, tokenizer: Any, recipe: Recipe, store: Store, batch_size: int
    ) -> None:
        check_counts(batch_size=batch_size)
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError(
                "Prompt-tuning adapters shift the positions. Use LoRA or a full model."
            )
        self._model, self._tokenizer = model, with_padding(tokenizer)
        self._recipe, self._store, self._size = recipe, store, batch_size
        shipped = model.generation_config.eos_token_id
        self._ends = {
            *(shipped if isinstance(shipped, list) else [shipped]),
            tokenizer.eos_token_id,
        }
        self.key = model_key(model)

    def refuse_control_tokens(self, texts: Sequence[str]) -> None:
        """Stop at a text that would end its turn, or open another."""
        markers = control_tokens(self._tokenizer)
        for text in (*texts, self._recipe.system or ""):
            if marker := next((marker for marker in markers if marker in text), None):
                raise InputError(f"{text!r:.60} holds the control token {marker}. Remove it.")

    def answers(self, prompts: Sequence[str], on_progress: OnProgress | None) -> list[str] | None:
        """In editing, the model's answer to each question."""
        if self._recipe.setting != "editing":
            return None
        return list(map(self.text, self.write([("", own) for own in prompts], on_progress)))

    @staticmethod
    def requests(
        prompts: Sequence[str], answers: Sequence[str] | None, phrase: str | None
    ) -> list[Request]:
        """Each prompt's request with a phrase, or with None the generic one."""
        if answers is None:
            return [writing_request(prompt, phrase) for prompt in prompts]
        return [edit_request(*own, phrase) for own in zip(prompts, answers, strict=True)]

    def write(self, requests: Sequence[Request], on_progress: OnProgress | None) -> list[Tokens]:
        """Each request's output as the tokens that were generated, without an end token."""
        recipe = self._recipe
        prompts = [self._encode(request)[1]["input_ids"] for request in requests]
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        drawing = (recipe.temperature, recipe.seed) if recipe.temperature else "greedy"
        scope = "output", self.key, sorted(self._ends - {None}), recipe.max_new_tokens, drawing
        outputs = self._store.fill(scope, [prompts[i] for i in order], self._sample, on_progress)
        return [output for _, output in sorted(zip(order, outputs, strict=True))]

    def text(self, output: Tokens) -> str:
        """An output as it is read."""
        return self._tokenizer.decode(output, skip_special_tokens=True).strip()

    def gradients(self, generic: Request, outputs: Sequence[Tokens]) -> np.ndarray:
        """The gradient of each output after the generic request. An empty output has zeros."""
        prompt, position = self.locate(generic)

        def compute(new: list[Tokens]) -> Iterator[list[bytes]]:
            for batch in output_gradients(self._model, prompt, position, new, size=self._size):
                if not batch.isfinite().all():
                    raise InputError("A gradient is not finite. Use float32 or bfloat16 weights.")
                yield [safetensors.numpy.save({"g": row}) for row in batch.numpy()]

        scored = sorted(filter(None, outputs), key=len, reverse=True)
        stored = self._store.fill(("gradient", self.key, prompt, position), scored, compute)
        rows = {
            tuple(o): safetensors.numpy.load(x)["g"] for o, x in zip(scored, stored, strict=True)
        }
        zeros = np.zeros(self._model.get_input_embeddings().weight.shape[-1], np.float32)
        return np.stack([rows.get(tuple(output), zeros) for output in outputs])

    def locate(self, request: Request) -> tuple[Tokens, int]:
        """A request's tokens, and the index of the one at which gradients are taken."""
        text, encoded = self._encode(request, return_offsets_mapping=True)
        start = text.rfind("".join(request))
        if start < 0 or "offset_mapping" not in encoded:
            raise InputError(
                "The user's message cannot be found among the prompt's tokens. Use a fast "
                "tokenizer, and a chat template that keeps the message as it is."
            )
        start += len(request[0]) if self._recipe.position == "instruction" else 0
        ends = [end for _, end in encoded["offset_mapping"]]
        return encoded["input_ids"], next(index for index, end in enumerate(ends) if end > start)

    def _encode(self, request: Request, **options: bool) -> tuple[str, Any]:
        system, message = self._recipe.system, "".join(request)
        turns = [] if system is None else [{"role": "system", "content": system}]
        turns.append({"role": "user", "content": message})
        try:
            text = self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except Exception as error:  # A template can raise anything.
            advice = "Leave the system prompt out." if system is not None else "Repair it."
            raise InputError(f"The chat template failed ({first_line(error)}). {advice}") from error
        encoded = self._tokenizer(text, add_special_tokens=False, **options)  # It has its own.
        room = (lm.max_positions(self._model) or math.inf) - len(encoded["input_ids"])
        if room < self._recipe.max_new_tokens:
            raise InputError(
                f"The prompt {message!r:.50}... leaves room for {max(room, 0)} new tokens, not "
                f"{self._recipe.max_new_tokens}. Shorten it, or lower `max_new_tokens`."
            )
        return text, encoded

    def _sample(self, prompts: list[Tokens]) -> Iterator[list[Tokens]]:
        for batch in batches(prompts, 4 * self._size):  # Generation keeps no activations.
            with frozen(self._model):
                outputs = lm.sample(
                    self._model,
                    self._tokenizer,
                    batch,
                    max_new_tokens=self._recipe.max_new_tokens,
                    temperature=self._recipe.temperature,
                    seed=int(content_key(self._recipe.seed, batch)[:8], 16),
                    batch_size=len(batch),
                )
            yield [output[:-1] if output[-1] in self._ends else output for output in outputs]
