"""A model behind an OpenAI-compatible server, for a live audit."""

from concurrent.futures import ThreadPoolExecutor

from offprints.shared.errors import require_extra
from offprints.shared.validate import check_int, check_limit

from .._method.limits import MOST_WORKERS
from .._method.live import Model
from .config import GenerationOptions


def endpoint_model(
    url: str,
    model: str,
    *,
    key_variable: str | None = None,
    template: str = "{prompt}",
    system: str | None = None,
    temperature: float = 0.7,
    top_p: float = 0.9,
    max_new_tokens: int = 100,
    workers: int = 8,
) -> Model:
    """A chat model behind an OpenAI-compatible server. A request raises once its retries fail.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable with the key: `OPENAI_API_KEY` by default.
        template: A text with `{prompt}` in it, such as an instruction or examples.
        system: A system message.
        temperature: 0 is greedy.
        top_p: The share of the probability that is sampled from.
        max_new_tokens: A longer answer is cut off, and scored as it is.
        workers: Requests at once.
    """
    options = GenerationOptions(template, system, temperature, top_p, max_new_tokens)
    check_limit("workers", check_int("workers", workers), MOST_WORKERS)
    require_extra("openai", package="bsa-audit", extra="endpoint")
    from offprints.shared.lm.endpoint import Endpoint

    server = Endpoint(url, model, key_variable=key_variable)

    def ask(prompt: str) -> str:
        return server(
            options.message(prompt),
            max_tokens=max_new_tokens,
            temperature=temperature,
            top_p=None if top_p == 1 else top_p,  # Some servers take no top_p at all.
            system=system,
        ).text

    def answer(prompts: list[str]) -> list[str]:
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(ask, prompts))

    return answer
