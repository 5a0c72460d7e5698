"""A model behind an OpenAI-compatible server as the rewriter."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.errors import require_extra
from offprints.shared.exports import public
from offprints.shared.validate import check_limit

from .._adapters.limits import MOST, check_sizes
from .chat_rewriter import ChatRewriter, temperature_for
from .config import Mode


@public
class EndpointRewriter(ChatRewriter):
    """A rewriter that asks a server. It needs the extra `endpoint`, and not torch.

    Lost connections, rate limits and server errors are retried. A request that still fails stops
    the run, which a `Bank` can resume.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        mode: As for `ChatRewriter`.
        show_scores: As for `ChatRewriter`.
        max_new_tokens: The longest reply, with its reasoning. A longer one counts as cut off.
        temperature: By default 0, which is greedy, or 1 in the mode `"random"`. That default gives
            way on a server that takes only its own.
        system: A system message.
        thinking: Whether a reasoning model thinks. By default the server decides.
        chat_template_kwargs: Variables for the server's chat template.
        extra_body: More fields for each request.
        workers: How many requests are under way at once.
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
        mode: Mode = "two-step",
        show_scores: bool = False,
        max_new_tokens: int = 2048,
        temperature: float | None = None,
        system: str | None = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        workers: int = 8,
        key_variable: str | None = None,
        retries: int = 6,
        timeout: float = 300,
        log_file: Path | str | None = None,
    ) -> None:
        require_extra("openai", package="rm-contrast", extra="endpoint")
        from offprints.shared.lm.client import ChatClient

        check_sizes(max_new_tokens=max_new_tokens, workers=workers)
        check_limit("`retries`", retries, MOST["retries"])
        client = ChatClient(
            url,
            model,
            key_variable=key_variable,
            system=system,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
            extra_body=extra_body,
            required=() if temperature is None else ["temperature"],
            workers=workers,
            retries=retries,
            timeout=timeout,
            log_file=log_file,
        )
        temperature = temperature_for(mode, temperature)
        chat = partial(client.ask, max_tokens=max_new_tokens, temperature=temperature)
        super().__init__(chat, mode=mode, show_scores=show_scores, workers=workers)
        # The name leaves the URL out: a port may change, and a bank checks the server in any case.
        self._url, self._about = client.url, client.about()
        self._settings: tuple[object, ...] = (model, max_new_tokens, temperature)
        if system is not None or self._about["fields"]:
            self._settings += (system, self._about["fields"])

    def _identity(self) -> tuple[object, ...]:
        return self._settings

    def _is_identified(self) -> bool:
        return False
