"""A model behind an OpenAI-compatible server as the editor."""

from collections.abc import Sequence
from typing import Any

from offprints.shared.errors import require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.chat import Reply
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
        max_new_tokens: The longest reply. A longer one counts as cut off.
        temperature: 0 is greedy. Some reasoning models accept only 1.
        key_variable: The environment variable with the API key: `OPENAI_API_KEY`, if that is set.
        retries: How often a request is repeated.
        timeout: The seconds that one attempt may take.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        max_new_tokens: int = 1024,
        temperature: float = 0.0,
        key_variable: str | None = None,
        retries: int = 6,
        timeout: float = 300,
    ) -> None:
        require_extra("openai", package="bmc-trl", extra="endpoint")
        from offprints.shared.lm.endpoint import Endpoint

        check_int("max_new_tokens", max_new_tokens, below=MOST_NEW_TOKENS + 1)
        check_int("retries", retries, least=0, below=MOST_RETRIES + 1)
        check_float("temperature", temperature, least=0)
        self._endpoint = Endpoint(
            url, model, key_variable=key_variable, retries=retries, timeout=timeout
        )
        self._options: dict[str, Any] = {"max_tokens": max_new_tokens, "temperature": temperature}
        self._key = content_key("endpoint", self._endpoint.url, model, temperature)

    def _ask(self, instructions: Sequence[str]) -> list[Reply]:
        return [self._endpoint(instruction, **self._options) for instruction in instructions]
