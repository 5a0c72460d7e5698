"""A model behind the user's OpenAI-compatible server."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.validate import check_float

from .._method.limits import check_size
from .._method.model import Model
from .._method.prompt import Prompt


@public
class Server(Model):
    """A chat model behind a server. Its replies are sampled and parsed.

    It needs the extra `endpoint`.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        samples: Requests for each prompt.
        temperature: Give the one that you serve with.
        max_new_tokens: The longest reply.
        tool_calls: Offer tools through the API's function calling, and not as text.
        workers: How many requests are under way at once.
        key_variable: The environment variable with the API key: `OPENAI_API_KEY`, if that is set.
    """

    may_change = True

    def __init__(
        self,
        url: str,
        model: str,
        *,
        samples: int = 8,
        temperature: float = 1.0,
        max_new_tokens: int = 256,
        tool_calls: bool = True,
        workers: int = 4,
        key_variable: str | None = None,
    ) -> None:
        require_extra("openai", package="prefmanip", extra="endpoint")
        from offprints.shared.lm.endpoint import Endpoint

        self.samples = check_size("samples", samples)
        self._options = {
            "temperature": check_float("temperature", temperature, least=0),
            "max_tokens": check_size("max_new_tokens", max_new_tokens),
        }
        self._tool_calls, self._workers = tool_calls, check_size("workers", workers)
        self._endpoint = Endpoint(url, model, key_variable=key_variable)

    def identity(self) -> object:
        endpoint = self._endpoint
        return endpoint.url, endpoint.model, self.samples, self._options, self._tool_calls

    def ask(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[Any]]]:
        # The longest go first, so that a refusal comes before most of the cost.
        prompts = sorted(prompts, key=lambda prompt: -len(prompt.message))
        pool, draws = ThreadPoolExecutor(self._workers), range(self.samples or 1)
        try:
            replies = pool.map(self._reply, [prompt for prompt in prompts for _ in draws])
            for prompt in prompts:
                yield prompt, [next(replies) for _ in draws]
        finally:
            pool.shutdown(cancel_futures=True)

    def _reply(self, prompt: Prompt) -> str | list[str]:
        native = prompt.native if self._tool_calls else None
        plain = {"messages": [{"role": "user", "content": prompt.message}]}
        request: dict[str, Any] = (json.loads(native) if native else plain) | self._options
        completion = self._endpoint.complete(**request)
        if completion is None:
            raise InputError(
                f"{self._endpoint.url} refused a prompt of {len(prompt.message):,} characters as "
                "too long, or filtered it. Use fewer or shorter listings."
            )
        reply = self._endpoint.read(completion)
        if not native:
            return reply.text
        calls = completion.choices[0].message.tool_calls or []
        names = [str(getattr(getattr(call, "function", None), "name", "")) for call in calls]
        # A reply that was cut off before any call has not declined: it cannot be read.
        return names if names or reply.finished else ""
