"""A chat model, local or behind a server, as a function from messages to replies."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared import lm
from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import Dtype, LoadOptions
from offprints.shared.threads import as_completed
from offprints.shared.validate import check_choice, check_counts, check_float, check_limit

from .sizes import MOST_MESSAGES_AT_ONCE, MOST_NEW_TOKENS, batches

Chat = Callable[[list[str]], list[str]]  # Gives a reply to each message.


@dataclass(frozen=True)
class ChatModel:
    """What `load_chat` gives.

    Attributes:
        ask: Yields the replies to some messages as they arrive, each under its message's index.
        scope: All that a reply depends on besides its message.
        about: The settings of its chat template or server.
        cache: For the replies that are answers.
        is_served: The model can change unseen, so the cache lasts only until a call ends.
    """

    ask: Callable[[list[str]], Iterator[dict[int, Reply]]]
    scope: object
    about: Mapping[str, Any]
    cache: Cache
    is_served: bool

    def __call__(self, messages: list[str]) -> list[str]:
        return ["" if reply.problem else reply.text for reply in self.replies(messages)]

    def replies(self, messages: list[str]) -> list[Reply]:
        """Each message's reply, with how it ended."""
        if self.is_served:
            with self.cache.until_finished((self.scope, messages), is_audited=False) as unfinished:
                return replace(self, cache=unfinished, is_served=False).replies(messages)

        def compute(new: list[str]) -> Iterator[dict[int, Reply | str]]:
            for batch in self.ask(new):
                yield {i: reply if reply.problem else reply.text for i, reply in batch.items()}

        found = self.cache.fill(self.scope, messages, compute, keep=lambda x: isinstance(x, str))
        return [Reply(reply) if isinstance(reply, str) else reply for reply in found]


def load_chat(
    name: str,
    *,
    endpoint: str | None = None,
    key_variable: str | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    system: str | None = None,
    thinking: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    batch_size: int = 8,
    workers: int | None = None,
    device: str | None = None,
    dtype: Dtype | None = None,
    cache: Path | str | Cache | None = None,
    log_file: Path | str | None = None,
    trust_remote_code: bool = False,
    ignore_size: bool = False,
) -> Chat:
    """A chat model for `llm_labels` and `llm_judge`. A reply that is no answer is empty.

    Args:
        name: A Hugging Face model's name or folder, or with `endpoint` the server's name for it.
        endpoint: The root of an OpenAI-compatible API. It needs the extra `endpoint`.
        key_variable: The environment variable with the key. Only OpenAI's API has a default.
        max_new_tokens: The longest reply, with its reasoning.
        temperature: By default 0, which is greedy, or a server's own if it takes no other.
        system: A system message.
        thinking: Whether a reasoning model thinks. By default a local one does not, and a server
            decides.
        chat_template_kwargs: Variables for the chat template.
        extra_body: More fields for each request to a server.
        batch_size: Messages that are answered at once.
        workers: The most requests to a server at once: by default `batch_size`.
        device: Such as cpu, cuda:1, or auto for all cards. By default the accelerator, if any.
        dtype: Of a local model: by default bfloat16 on a GPU, and float32 on a CPU.
        cache: A folder for the replies. A server's model can change under its name, so its replies
            are kept only until the call that asked for them ends. An empty reply is never kept.
        log_file: Each request to a server and its raw response are appended to it.
        trust_remote_code: Run the Python code that comes with a local model.
        ignore_size: Load a local model even if it seems too large for the device.
    """
    check_counts(max_new_tokens=max_new_tokens, batch_size=batch_size)
    check_limit("`max_new_tokens`", max_new_tokens, MOST_NEW_TOKENS)
    check_limit("`batch_size`", batch_size, MOST_MESSAGES_AT_ONCE)
    check_choice("dtype", dtype or "float32", Dtype)
    if endpoint and (device or dtype):
        raise InputError("`device` and `dtype` are for a local model. Leave them out.")
    if not endpoint and (key_variable or extra_body or workers or log_file):
        raise InputError(
            "`key_variable`, `extra_body`, `workers` and `log_file` are for an endpoint. Leave "
            "them out."
        )
    sampling = {
        "max_tokens": max_new_tokens,
        "temperature": check_float("temperature", temperature or 0.0, least=0),
    }
    settings: dict[str, Any] = {"system": system, "chat_template_kwargs": chat_template_kwargs}

    if endpoint:
        require_extra("openai", package="ted-thesaurus", extra="endpoint")
        from offprints.shared.lm.client import ChatClient

        client = ChatClient(
            endpoint,
            name,
            key_variable=key_variable,
            thinking=thinking,
            extra_body=extra_body,
            required=() if temperature is None else ["temperature"],
            workers=batch_size if workers is None else workers,
            log_file=log_file,
            **settings,
        )
        ask, about, weights = partial(_ask_server, client, sampling), client.about(), None
    else:
        loading = LoadOptions(
            device=device, dtype=dtype, trust_remote_code=trust_remote_code, ignore_size=ignore_size
        )
        loaded = lm.load_model(name, loading, package="ted-thesaurus")
        chat = lm.LocalChat(*loaded, thinking=bool(thinking), **settings)
        ask = partial(_ask_local, chat, sampling, batch_size)
        about, weights = chat.template.about(), lm.model_key(*loaded)

    is_given = isinstance(cache, Cache)  # Whoever gives a `Cache` decides how long it lasts.
    store = cache if isinstance(cache, Cache) else Cache(cache)
    scope = "reply", weights, about, sampling
    return ChatModel(ask, scope, about, store, is_served=bool(endpoint) and not is_given)


def _ask_server(
    client: Any, sampling: Mapping[str, Any], messages: list[str]
) -> Iterator[dict[int, Reply]]:
    with closing(as_completed(partial(client.ask, **sampling), messages, client.workers)) as done:
        yield from ({index: reply} for index, reply in done)


def _ask_local(
    chat: Any, sampling: Mapping[str, Any], size: int, messages: list[str]
) -> Iterator[dict[int, Reply]]:
    from offprints.shared.lm.prompts import control_tokens

    # The messages quote another model's outputs, which must not open or close a chat turn.
    marks = re.compile("|".join(map(re.escape, control_tokens(chat.tokenizer).values())) or "(?!)")
    for indices in batches(range(len(messages)), size):
        texts = [marks.sub(" ", messages[index]) for index in indices]
        seed = int(content_key(texts)[:8], 16)
        replies = chat.ask_all(texts, seed=seed, batch_size=size, **sampling)
        yield dict(zip(indices, replies, strict=True))
