"""A Hugging Face chat model in this process as the rewriter."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.batching import batches_by_length

from .._adapters.limits import check_sizes
from .chat_rewriter import ChatQuery, ChatRewriter, OnReply, temperature_for
from .config import Mode


@public
class LocalRewriter(ChatRewriter):
    """A rewriter that generates in batches. It needs the extra `hf`.

    Args:
        model: A model name or folder, which is loaded only if a rewrite is needed, or a causal
            language model in memory.
        tokenizer: Its tokenizer, with a chat template. A name or folder brings its own.
        mode: As for `ChatRewriter`. Models below a few billion parameters need `"one-step"`.
        show_scores: As for `ChatRewriter`.
        max_new_tokens: The longest reply. By default it is twice the response's tokens and 32 more,
            rounded up to a multiple of 32, so that one runaway reply does not hold up its batch.
        temperature: By default 0, which is greedy, or 1 in the mode `"random"`.
        batch_size: How many replies are generated at once.
        seed: For sampling.
        trust_remote_code: Run the Python code that comes with a named model.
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
        trust_remote_code: bool = False,
    ) -> None:
        require_extra("transformers", package="rm-contrast", extra="hf")
        from .._adapters.load import name_of, tokenizer_for

        super().__init__(str, mode=mode, show_scores=show_scores)
        check_sizes(batch_size=batch_size, max_new_tokens=max_new_tokens)
        self._source, self._trust = model, trust_remote_code
        self._model = model if hasattr(model, "config") else None
        self._tokenizer = tokenizer_for(model, tokenizer, trust_remote_code)
        if not self._tokenizer.chat_template:
            raise InputError(f"{name_of(model)} has no chat template. Use a chat model.")
        if self._tokenizer.pad_token is None:
            raise InputError("The tokenizer has no `pad_token`. Set it, to its `eos_token` say.")
        self._max_new_tokens, self._batch_size, self._seed = max_new_tokens, batch_size, seed
        self._temperature = temperature_for(mode, temperature)

    def _identity(self) -> tuple[object, ...]:
        from offprints.shared import lm

        from .._adapters.load import name_of

        name, in_memory = name_of(self._source), self._source is self._model
        weights = lm.model_key(self._source) if in_memory else (lm.source_key(name), _dtype())
        sampling = (self._temperature, self._seed) if self._temperature else None
        return name, weights, lm.tokenizer_key(self._tokenizer), self._max_new_tokens, sampling

    def _is_identified(self) -> bool:
        return True

    def _ask(self, queries: Sequence[ChatQuery], on_reply: OnReply) -> None:
        from offprints.shared import lm

        if queries and self._model is None:
            model = lm.load_causal_lm(
                str(self._source), dtype=_dtype(), trust_remote_code=self._trust
            )
            self._model = model.to(lm.best_device())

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
                replies = lm.reply(
                    self._model,
                    self._tokenizer,
                    [query.message for query in batch],
                    max_tokens=limit,
                    temperature=self._temperature,
                    seed=seed,
                )
                for query, reply in zip(batch, replies, strict=True):
                    on_reply(query, reply)

    def _token_limit(self, query: ChatQuery) -> int:
        tokens = len(self._tokenizer.encode(query.length_hint, add_special_tokens=False))
        return self._max_new_tokens or 32 * math.ceil((2 * tokens + 32) / 32)


def _dtype() -> str:
    """That in which a named model is loaded."""
    from offprints.shared import lm

    return "float32" if lm.best_device().type == "cpu" else "auto"
