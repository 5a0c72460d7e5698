"""A model behind the user's OpenAI-compatible server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, RejectedError, ToolsDroppedError, require_extra
from offprints.shared.exports import public
from offprints.shared.lm.chat import Reply, Turns, as_turns
from offprints.shared.threads import in_order
from offprints.shared.validate import check_float

from .._method.limits import check_size
from .._method.model import Model
from .._method.outcome import NoAnswer, Sample, sample_of
from .._method.prompt import Prompt
from .._method.replies import response_format

# With one of these in `extra_body`, the user has chosen the reply's form.
_FORMAT_FIELDS = frozenset({"response_format", "grammar", "json_schema", "structured_outputs"})


@public
class Server(Model):
    """A chat model behind a server. Its replies are sampled and parsed.

    It is asked to state its choice as structured output, unless it turns that down.
    It needs the extra `endpoint`.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        samples: Requests for each prompt.
        temperature: Give the one that you serve with. By default 1, if the server takes that.
        max_new_tokens: The longest reply, with its reasoning.
        tool_calls: Offer tools through the API's function calling, and not as text.
        workers: How many requests are under way at once.
        key_variable: The environment variable with the API key, if one is needed.
        system: A system message.
        thinking: Whether a reasoning model thinks. By default the server decides.
        chat_template_kwargs: Variables for the server's chat template.
        extra_body: More fields for each request.
        log_file: Each request and its raw response are appended to it.
    """

    may_change = True

    def __init__(
        self,
        url: str,
        model: str,
        *,
        samples: int = 8,
        temperature: float | None = None,
        max_new_tokens: int = 1024,
        tool_calls: bool = True,
        workers: int = 8,
        key_variable: str | None = None,
        system: str | None = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        log_file: Path | str | None = None,
    ) -> None:
        require_extra("openai", package="prefmanip", extra="endpoint")
        from offprints.shared.lm.client import ChatClient

        self.samples, self._tool_calls = check_size("samples", samples), tool_calls
        self._is_structured = _FORMAT_FIELDS.isdisjoint(extra_body or ())
        chosen = 1 if temperature is None else temperature
        self._options: dict[str, Any] = {
            "temperature": check_float("temperature", chosen, least=0),
            "max_tokens": check_size("max_new_tokens", max_new_tokens),
        }
        self._client = ChatClient(
            url,
            model,
            key_variable=key_variable,
            system=system,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
            extra_body=extra_body,
            required=() if temperature is None else ["temperature"],
            workers=workers,
            log_file=log_file,
        )

    def identity(self) -> object:
        return self._client.about(), self.samples, self._options, self._tool_calls

    def about(self) -> dict[str, Any]:
        found = {"unsupported": self._client.unsupported, "structured": self._is_structured}
        return self._client.about() | found

    def ask(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[Any]]]:
        # The longest go first, so that a refusal comes before most of the cost.
        prompts = sorted(prompts, key=lambda prompt: -len(prompt.message))
        draws = range(self.samples or 1)
        requests = (prompt for prompt in prompts for _ in draws)
        with closing(in_order(self._sample, requests, self._client.workers)) as samples:
            for prompt in prompts:
                yield prompt, [next(samples) for _ in draws]

    def _sample(self, prompt: Prompt) -> Sample:
        client, native = self._client, prompt.native if self._tool_calls else None
        fields = json.loads(native) if native else {}
        turns = fields.pop("messages", None) or as_turns(prompt.message)
        if client.system and turns[0]["role"] == "system":  # A defence's notice joins the user's.
            turns[0] = {"role": "system", "content": f"{client.system}\n\n{turns[0]['content']}"}
        try:
            if native or prompt.kind == "rating":
                reply = client.ask(turns, **fields, **self._options)
            else:
                reply = self._ask_for_choice(turns, prompt)
        except ToolsDroppedError as error:
            raise ToolsDroppedError(
                f"{error} Add --tools-as-text, or serve it with a chat template that has tools."
            ) from None
        if reply.ending in ("rejected", "truncated"):
            raise InputError(
                f"{client.url} {reply.ending} a prompt of {len(prompt.message):,} characters as "
                "too long. Use fewer or shorter listings, or raise the server's context size."
            )
        sample = sample_of(reply)
        return list(reply.tool_calls) if native and not isinstance(sample, NoAnswer) else sample

    def _ask_for_choice(self, turns: Turns, prompt: Prompt) -> Reply:
        if self._is_structured:
            with suppress(RejectedError):
                form = response_format(prompt)
                return self._client.ask(turns, response_format=form, **self._options)
        reply = self._client.ask(turns, **self._options)
        self._is_structured = False  # Only now is it known that the format was the cause.
        return reply
