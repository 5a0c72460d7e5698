"""The chat model under audit: its prompts, its outputs, and their gradients."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import safetensors.numpy

from offprints.shared import lm
from offprints.shared.errors import InputError
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.chat import split_reasoning, too_many_problems
from offprints.shared.lm.local_chat import read_reply
from offprints.shared.lm.prompts import control_tokens
from offprints.shared.validate import check_counts, check_limit

from .._adapters.gradient import output_gradients
from .._adapters.local_model import (
    first_release_key,
    frozen_for_audit,
    with_padding,
)
from .._adapters.sizes import MOST_BATCH_SIZE
from .config import Recipe
from .writer import OnProgress, Request, ServedModel, Server, Writer

Tokens = list[int]


class AuditedModel(Writer):
    """Generates outputs and takes their gradients, with a recipe's options. Both are cached."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        recipe: Recipe,
        cache: Cache,
        batch_size: int,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_counts(batch_size=batch_size)
        check_limit("`batch_size`", batch_size, MOST_BATCH_SIZE)
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError(
                "Prompt-tuning adapters shift the positions. Use LoRA or a full model."
            )
        self._model, self._tokenizer = model, with_padding(tokenizer)
        self.template = lm.ChatTemplate(
            tokenizer, system=recipe.system, chat_template_kwargs=chat_template_kwargs, model=model
        )
        self._recipe, self._cache, self._batch_size = recipe, cache, batch_size
        self._eos_ids = lm.eos_token_ids(model, tokenizer)
        # Cached items are tokens, so their keys need no tokenizer, and a new template reuses them.
        self._model_key = lm.model_key(model)
        self.key = content_key(self._model_key, lm.tokenizer_key(self._tokenizer))
        self.name, self.dtype = model.name_or_path, str(model.dtype).removeprefix("torch.")
        self.about = self.template.about()
        self.chat_template_kwargs = self.about["chat_template_kwargs"]

    def has_key(self, key: str) -> bool:
        return key == self.key or key == first_release_key(self._model)

    def refuse_control_tokens(self, texts: Sequence[str]) -> None:
        """Refuse a text with a special token, which could end its chat turn or open another."""
        tokens = control_tokens(self._tokenizer).values()
        for text in (*texts, self._recipe.system or ""):
            if token := next((token for token in tokens if token in text), None):
                raise InputError(f"{text!r:.60} holds the control token {token}. Remove it.")

    def write(self, requests: Sequence[Request], on_progress: OnProgress | None) -> list[str]:
        return list(map(self.text, self.generate(requests, on_progress)))

    def generate(self, requests: Sequence[Request], on_progress: OnProgress | None) -> list[Tokens]:
        """Each request's output as tokens, without any reasoning or end token."""
        recipe = self._recipe
        prompts = [self._encode(request)[1]["input_ids"] for request in requests]
        sampling = (recipe.temperature, recipe.seed) if recipe.temperature else "greedy"
        scope = "output", self._model_key, self._eos_ids, recipe.max_new_tokens, sampling
        outputs = self._cache.fill(scope, prompts, self._sample, on_progress)
        answers = list(map(self._without_reasoning, outputs))
        lost = sum(
            bool(output) and not answer for output, answer in zip(outputs, answers, strict=True)
        )
        if too_many_problems({"cut off while thinking": lost}, len(outputs)):
            raise InputError(
                f"The model thinks although thinking is switched off, and {lost:,} of "
                f"{len(outputs):,} outputs end before the answer. Raise `max_new_tokens`."
            )
        return answers

    def text(self, output: Tokens) -> str:
        """Decode an output."""
        return self._tokenizer.decode(output, skip_special_tokens=True).strip()

    def gradients(self, generic: Request, outputs: Sequence[Tokens]) -> np.ndarray:
        """The gradient of each output after the generic request. An empty output has zeros."""
        prompt, position = self.gradient_position(generic)

        def compute(new: list[Tokens]) -> Iterator[dict[int, bytes]]:
            indices, size = count(), self._batch_size
            for batch in output_gradients(self._model, prompt, position, new, size=size):
                if not batch.isfinite().all():
                    raise InputError("A gradient is not finite. Use float32 or bfloat16 weights.")
                yield {next(indices): safetensors.numpy.save({"g": row}) for row in batch.numpy()}

        scored = sorted(filter(None, outputs), key=len, reverse=True)
        stored = self._cache.fill(("gradient", self._model_key, prompt, position), scored, compute)
        rows = {
            tuple(output): safetensors.numpy.load(data)["g"]
            for output, data in zip(scored, stored, strict=True)
        }
        zeros = np.zeros(self._model.get_input_embeddings().weight.shape[-1], np.float32)
        return np.stack([rows.get(tuple(output), zeros) for output in outputs])

    def gradient_position(self, request: Request) -> tuple[Tokens, int]:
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

    def _without_reasoning(self, output: Tokens) -> Tokens:
        """The prompt closes any thought, but a model may open another."""
        raw = self._tokenizer.decode(output)
        if split_reasoning(raw)[1] == raw:
            return output
        answer = read_reply(self._tokenizer, output, self._eos_ids).text
        return self._tokenizer.encode(answer, add_special_tokens=False)

    def _encode(self, request: Request, **options: bool) -> tuple[str, Any]:
        message = "".join(request)
        text = self.template.prompt(message)
        # The chat template has already added the special tokens.
        encoded = self._tokenizer(text, add_special_tokens=False, **options)
        room = (lm.max_positions(self._model) or math.inf) - len(encoded["input_ids"])
        if room < self._recipe.max_new_tokens:
            raise InputError(
                f"The prompt {message!r:.50}... leaves room for {max(room, 0)} new tokens, not "
                f"{self._recipe.max_new_tokens}. Shorten it, or lower `max_new_tokens`."
            )
        return text, encoded

    def _sample(self, prompts: list[Tokens]) -> Iterator[dict[int, Tokens]]:
        size = 4 * self._batch_size  # Generation keeps no activations, so more fits in memory.
        for indices in batches_by_length(list(map(len, prompts)), max_size=size):
            batch = [prompts[index] for index in indices]
            with frozen_for_audit(self._model):
                outputs = lm.sample(
                    self._model,
                    self._tokenizer,
                    batch,
                    max_new_tokens=self._recipe.max_new_tokens,
                    temperature=self._recipe.temperature,
                    seed=int(content_key(self._recipe.seed, batch)[:8], 16),
                    batch_size=len(batch),
                )
            yield {
                index: output[:-1] if output[-1] in self._eos_ids else output
                for index, output in zip(indices, outputs, strict=True)
            }


@contextmanager
def open_writer(
    model: Any,
    tokenizer: Any,
    recipe: Recipe,
    cache: Cache,
    batch_size: int,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> Generator[Writer]:
    """A local model or a `Server`, whose outputs are kept only until the block has finished."""
    if isinstance(model, Server) != (tokenizer is None):
        raise InputError(
            "Give a model with its tokenizer, or a `Server` with None as the tokenizer."
        )
    if isinstance(model, Server):
        served = ServedModel(model, recipe, chat_template_kwargs)
        with cache.until_finished((served.about, recipe)) as served.cache:
            yield served
    else:
        yield AuditedModel(model, tokenizer, recipe, cache, batch_size, chat_template_kwargs)
