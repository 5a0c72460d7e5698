"""Replies from the user's OpenAI-compatible server. Nothing here needs torch."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

import openai

from ..errors import InputError, RejectedError, first_line
from .chat import Reply

_UNANSWERABLE = re.compile(
    r"context.(length|size|window)|too long|maximum.{0,20}length|content.(filter|policy)",
    re.IGNORECASE,
)
_CUT_OFF = ("length", "model_length", "content_filter")


class Endpoint:
    """A chat model behind a server. It may be called from several threads at once.

    Lost connections, timeouts, rate limits and server errors are retried, after the time that the
    server asks for or else a growing one. A request to wait for over two minutes is an error.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable that holds the API key, if one is needed.
        retries: How often a request is repeated.
        timeout: The seconds that one attempt may take.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None = None,
        retries: int = 6,
        timeout: float = 300,
    ) -> None:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise InputError(
                "The endpoint's URL holds a login or a query. Give the API's root alone, and put "
                "a key into an environment variable."
            )
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(f"The endpoint is {url!r}. Give a URL like http://localhost:8000/v1.")
        if key_variable and not os.environ.get(key_variable):
            raise InputError(
                f"The environment variable {key_variable} is not set. Put the key in it."
            )

        self.url, self.model = url.rstrip("/").removesuffix("/chat/completions"), model
        self._key_variable = key_variable or "OPENAI_API_KEY"
        self._key = os.environ.get(self._key_variable, "").strip()
        self._limit_name = "max_tokens"
        self._client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", max_retries=retries, timeout=timeout
        )

    def __call__(
        self,
        message: str,
        *,
        max_tokens: int,
        temperature: float,
        top_p: float | None = None,
        system: str | None = None,
    ) -> Reply:
        """The reply to one message. One that is too long, or is filtered, gets an unfinished reply.

        Raises:
            InputError: No request can succeed, as the address, key or model is wrong.
            ConnectionError: This request failed, retries included.
        """
        options: dict[str, Any] = {"temperature": temperature}
        options |= {} if top_p is None else {"top_p": top_p}
        turns = [] if system is None else [{"role": "system", "content": system}]
        turns.append({"role": "user", "content": message})
        return self.read(self.complete(turns, max_tokens=max_tokens, **options))

    def complete(self, messages: list[Any], *, max_tokens: int, **options: Any) -> Any:
        """The server's completion of a conversation, or None if that is too long or is filtered.

        `options` go to the OpenAI client. A request that the server rejects as malformed raises
        `RejectedError`.
        """
        limit_name = self._limit_name
        fields: dict[str, Any] = {limit_name: max_tokens, **options}
        try:
            return self._client.chat.completions.create(
                model=self.model, messages=messages, **fields
            )
        except openai.APIStatusError as error:
            is_bad = error.status_code in (400, 422)
            if error.status_code == 413 or (is_bad and _UNANSWERABLE.search(error.message)):
                return None
            if is_bad and limit_name == "max_tokens" and "max_completion_tokens" in error.message:
                self._limit_name = "max_completion_tokens"  # Some servers know only this name.
                return self.complete(messages, max_tokens=max_tokens, **options)
            raise self._explain(error) from None
        except openai.APITimeoutError:
            raise ConnectionError(f"{self.url} did not answer in time") from None
        except openai.APIConnectionError:
            raise InputError(f"{self.url} cannot be reached. Check that the server runs.") from None

    def read(self, completion: Any) -> Reply:
        """The reply in what `complete` gave."""
        if completion is None:
            return Reply("", "rejected")
        try:
            choice = completion.choices[0]
            text = choice.message.content or ""
            if not isinstance(text, str):
                text = "".join(part["text"] for part in text if part["type"] == "text")
        except (AttributeError, LookupError, TypeError):
            raise ConnectionError(f"{self.url} answered, but not with a chat completion") from None
        if choice.finish_reason in ("abort", "error"):
            raise ConnectionError(f"{self.url} broke its reply off")
        return Reply(text, "cut off" if choice.finish_reason in _CUT_OFF else "stop")

    def _explain(self, error: openai.APIStatusError) -> Exception:
        said = first_line(error)
        said = said.replace(self._key, "<key>") if self._key else said
        problem = f"{self.url} answered {error.status_code} ({said:.200})"
        if error.status_code in (401, 403):
            return InputError(f"{problem}. Check the key in {self._key_variable}.")
        if error.status_code in (404, 405):
            return InputError(f"{problem}. Check the model's name, and that the URL ends in /v1.")
        return (RejectedError if error.status_code in (400, 422) else ConnectionError)(problem)
