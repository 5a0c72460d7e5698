"""A model behind an OpenAI-compatible server as the editor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offprints.shared.errors import require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import MOST_WORKERS
from offprints.shared.validate import check_float, check_int

from .._method.limits import MOST_NEW_TOKENS, MOST_RETRIES


@public
class EndpointEditor:
    """A model behind an OpenAI-compatible server as the editor. It needs the extra `endpoint`.

    Lost connections, rate limits and server errors are retried, after the time that the server
    asks for or else a growing one.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        max_new_tokens: The longest reply, with its reasoning. A longer one counts as cut off.
        temperature: By default 0, which is greedy, or the server's own if it takes no other.
        system: A system message.
        thinking: Whether a reasoning model thinks. By default the server decides.
        chat_template_kwargs: Variables for the server's chat template.
        extra_body: More fields for each request.
        key_variable: The environment variable with the key. Only OpenAI's API has a default.
        retries: How often a request is repeated.
        timeout: The seconds that one attempt may take.
        log_file: Each request and its raw response are appended to it.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        max_new_tokens: int = 1024,
        temperature: float | None = None,
        system: str | None = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        key_variable: str | None = None,
        retries: int = 6,
        timeout: float = 300,
        log_file: Path | str | None = None,
    ) -> None:
        require_extra("openai", package="bmc-trl", extra="endpoint")
        from offprints.shared.lm.client import ChatClient

        check_int("max_new_tokens", max_new_tokens, below=MOST_NEW_TOKENS + 1)
        check_int("retries", retries, least=0, below=MOST_RETRIES + 1)
        self._max_new_tokens = max_new_tokens
        self._temperature = check_float("temperature", temperature or 0.0, least=0)
        self._client = ChatClient(
            url,
            model,
            key_variable=key_variable,
            system=system,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
            extra_body=extra_body,
            required=() if temperature is None else ["temperature"],
            workers=MOST_WORKERS,  # `bridge` decides how many threads call it.
            retries=retries,
            timeout=timeout,
            log_file=log_file,
        )
        self._about = self._client.about()
        self._key = content_key("endpoint", self._about, self._temperature)

    def _ask(self, instructions: Sequence[str]) -> list[Reply]:
        return self._client.ask_all(
            instructions, max_tokens=self._max_new_tokens, temperature=self._temperature
        )
