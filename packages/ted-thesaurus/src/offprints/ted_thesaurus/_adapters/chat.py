"""A chat model, local or behind a server, as a function from messages to replies."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal

from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.cache import Cache
from offprints.shared.lm.chat import Reply
from offprints.shared.validate import check_choice, check_counts, check_limit

from .sizes import MOST_MESSAGES_AT_ONCE, MOST_NEW_TOKENS, batches

Dtype = Literal["float32", "bfloat16", "float16"]
Chat = Callable[[list[str]], list[str]]  # Gives a reply to each message.


def load_chat(
    name: str,
    *,
    endpoint: str | None = None,
    key_variable: str | None = None,
    max_new_tokens: int = 256,
    batch_size: int = 8,
    dtype: Dtype | None = None,
    cache: Path | str | Cache | None = None,
    trust_remote_code: bool = False,
) -> Chat:
    """A greedy chat model for `llm_labels` and `llm_judge`. A reply that is cut off is empty.

    Args:
        name: A Hugging Face model's name or folder, or with `endpoint` the server's name for it.
        endpoint: The root of an OpenAI-compatible API. It needs the extra `endpoint`.
        key_variable: The environment variable with the server's key: `OPENAI_API_KEY` by default.
        max_new_tokens: The longest reply.
        batch_size: Messages that are answered at once.
        dtype: Of a local model's weights: float32 by default.
        cache: A folder for the replies. A server's model can change under its name, so its replies
            are kept only until the call that asked for them ends. An empty reply is never kept.
        trust_remote_code: Run the Python code that comes with a local model.
    """
    check_counts(max_new_tokens=max_new_tokens, batch_size=batch_size)
    check_limit("`max_new_tokens`", max_new_tokens, MOST_NEW_TOKENS)
    check_limit("`batch_size`", batch_size, MOST_MESSAGES_AT_ONCE)
    if (endpoint and dtype) or (key_variable and not endpoint):
        raise InputError("`dtype` is for a local model, and `key_variable` for an endpoint.")
    store = cache if isinstance(cache, Cache) else Cache(cache)
    identity, answer = (
        _served(endpoint, name, key_variable)
        if endpoint
        else _local(name, dtype or "float32", trust_remote_code)
    )

    def replies(messages: list[str]) -> Iterator[dict[int, str]]:
        for indices in batches(range(len(messages)), batch_size):
            batch = answer([messages[index] for index in indices], max_new_tokens)
            yield {
                index: reply.text if reply.finished else ""
                for index, reply in zip(indices, batch, strict=True)
            }

    def chat(messages: list[str]) -> list[str]:
        scope = "reply", identity, max_new_tokens
        if not endpoint or store is cache:  # Whoever gives a `Cache` decides how long it lasts.
            return store.fill(scope, messages, replies, keep=_has_text)
        with store.until_finished((scope, messages)) as unfinished:
            return unfinished.fill(scope, messages, replies, keep=_has_text)

    return chat


def _has_text(reply: str) -> bool:
    return bool(reply.strip())


def _served(url: str, name: str, key_variable: str | None) -> tuple[object, Any]:
    """What identifies a server's model in the cache, and a function that asks it."""
    require_extra("openai", package="ted-thesaurus", extra="endpoint")
    from offprints.shared.lm.endpoint import Endpoint

    server = Endpoint(url, name, key_variable=key_variable)

    def answer(messages: list[str], max_new_tokens: int) -> list[Reply]:
        with ThreadPoolExecutor(len(messages)) as pool:
            return list(
                pool.map(partial(server, max_tokens=max_new_tokens, temperature=0), messages)
            )

    return (server.url, name), answer


def _local(name: str, dtype: Dtype, trust_remote_code: bool) -> tuple[object, Any]:
    """What identifies a local model in the cache, and a function that asks it."""
    from offprints.shared import lm

    from .local_model import control_tokens, with_padding

    check_choice("dtype", dtype, Dtype)
    tokenizer = with_padding(lm.load_tokenizer(name, trust_remote_code=trust_remote_code))
    model: Any = lm.load_causal_lm(name, dtype=dtype, trust_remote_code=trust_remote_code)
    identity, model = lm.model_key(model, tokenizer), model.to(lm.best_device())
    markers = re.compile("|".join(map(re.escape, control_tokens(tokenizer))) or "(?!)")

    def answer(messages: list[str], max_new_tokens: int) -> list[Reply]:
        # The messages quote another model's outputs, which must not open or close a chat turn.
        texts = [markers.sub(" ", message) for message in messages]
        return lm.reply(model, tokenizer, texts, max_tokens=max_new_tokens)

    return identity, answer
