"""A model behind an OpenAI-compatible server as the rewriter."""

from functools import partial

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
        max_new_tokens: The longest reply. A longer one counts as cut off.
        temperature: By default 0, which is greedy, or 1 in the mode `"random"`.
        workers: How many requests are under way at once.
        key_variable: The environment variable with the API key: `OPENAI_API_KEY`, if that is set.
        retries: How often a request is repeated.
        timeout: The seconds that one attempt may take.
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
        workers: int = 4,
        key_variable: str | None = None,
        retries: int = 6,
        timeout: float = 300,
    ) -> None:
        require_extra("openai", package="rm-contrast", extra="endpoint")
        from offprints.shared.lm.endpoint import Endpoint

        check_sizes(max_new_tokens=max_new_tokens)
        check_limit("`retries`", retries, MOST["retries"])
        temperature = temperature_for(mode, temperature)
        server = Endpoint(url, model, key_variable=key_variable, retries=retries, timeout=timeout)
        chat = partial(server, max_tokens=max_new_tokens, temperature=temperature)
        super().__init__(chat, mode=mode, show_scores=show_scores, workers=workers)
        # The name leaves the URL out: a port may change, and a bank checks the server in any case.
        self._settings, self._url = (model, max_new_tokens, temperature), server.url

    def _identity(self) -> tuple[object, ...]:
        return self._settings

    def _is_identified(self) -> bool:
        return False
