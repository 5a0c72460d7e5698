"""A Hugging Face chat model in this process as the rewriter."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.options import Dtype, LoadOptions

from .._adapters.limits import check_sizes
from .chat_rewriter import ChatQuery, ChatRewriter, OnReply, temperature_for
from .config import Mode

_THINKING_TOKENS = 2048


@public
class LocalRewriter(ChatRewriter):
    """A rewriter that generates in batches. It needs the extra `hf`.

    Args:
        model: A model name or folder, which is loaded only if a rewrite is needed, or a causal
            language model in memory, which keeps its device and dtype.
        tokenizer: Its tokenizer, with a chat template. A name or folder brings its own.
        mode: As for `ChatRewriter`. Models below a few billion parameters need `"one-step"`.
        show_scores: As for `ChatRewriter`.
        max_new_tokens: The longest reply. By default it is twice the response's tokens and 32 more,
            rounded up to a multiple of 32, so that one runaway reply does not hold up its batch.
            With `thinking` it is 2,048 more.
        temperature: By default 0, which is greedy, or 1 in the mode `"random"`.
        batch_size: How many replies are generated at once.
        seed: For sampling.
        system: A system message.
        thinking: Let a reasoning model think before it rewrites.
        chat_template_kwargs: Variables for the chat template.
        device: Such as cpu, cuda:1, or auto for all cards. By default the accelerator, if any.
        dtype: By default bfloat16 on a GPU, and float32 on a CPU.
        trust_remote_code: Run the Python code that comes with a named model.
        ignore_size: Load a named model even if it seems too large for the device.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        mode: Mode = "two-step",
        show_scores: bool = False,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        batch_size: int = 16,
        seed: int = 0,
        system: str | None = None,
        thinking: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        device: str | None = None,
        dtype: Dtype | None = None,
        trust_remote_code: bool = False,
        ignore_size: bool = False,
    ) -> None:
        require_extra("transformers", package="rm-contrast", extra="hf")
        from .._adapters.load import name_of, open_model

        super().__init__(str, mode=mode, show_scores=show_scores)
        check_sizes(batch_size=batch_size, max_new_tokens=max_new_tokens)
        loading = LoadOptions(
            device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
        )
        self._checkpoint, self._tokenizer = open_model(model, tokenizer, loading, "causal")
        self._model_name, self._model = name_of(model), None if self._checkpoint else model
        self._about = lm.ChatTemplate(
            self._tokenizer,
            system=system,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
        ).about()
        self._max_new_tokens, self._batch_size, self._seed = max_new_tokens, batch_size, seed
        self._temperature = temperature_for(mode, temperature)

    def _identity(self) -> tuple[object, ...]:
        weights = self._checkpoint.key() if self._checkpoint else lm.model_key(self._model)
        sampling = (self._temperature, self._seed) if self._temperature else None
        template = lm.tokenizer_key(self._tokenizer), self._about
        return self._model_name, weights, template, self._max_new_tokens, sampling

    def _is_identified(self) -> bool:
        return True

    def _ask(self, queries: Sequence[ChatQuery], on_reply: OnReply) -> None:
        if not queries:
            return
        if self._checkpoint and self._model is None:
            self._checkpoint.check_memory()
            self._model = self._checkpoint.load()
        chat = lm.LocalChat(self._model, self._tokenizer, **self._about)

        by_limit: dict[int, list[ChatQuery]] = defaultdict(list)
        for query in sorted(queries, key=lambda query: len(query.message)):
            by_limit[self._token_limit(query)].append(query)
        for limit, group in by_limit.items():
            lengths = [len(query.message) for query in group]
            batches = batches_by_length(lengths, max_size=self._batch_size, longest_first=False)
            for indices in batches:
                batch = [group[index] for index in indices]
                # Two batches of the random baseline can hold the same messages, and must differ.
                seed = int(content_key(self._seed, [query.key for query in batch])[:8], 16)
                replies = chat.ask_all(
                    [query.message for query in batch],
                    max_tokens=limit,
                    temperature=self._temperature,
                    seed=seed,
                    batch_size=len(batch),
                )
                for query, reply in zip(batch, replies, strict=True):
                    on_reply(query, reply)

    def _token_limit(self, query: ChatQuery) -> int:
        tokens = len(self._tokenizer.encode(query.length_hint, add_special_tokens=False))
        thought = _THINKING_TOKENS if self._about["thinking"] else 0
        return self._max_new_tokens or thought + 32 * math.ceil((2 * tokens + 32) / 32)
