"""A model behind an OpenAI-compatible server, for a live audit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared.errors import require_extra
from offprints.shared.lm.chat import Reply
from offprints.shared.lm.options import MOST_WORKERS
from offprints.shared.validate import check_int, check_limit

from .._method.asking import Model, Responder
from .config import TEMPERATURE, TOP_P, GenerationOptions


def endpoint_model(
    url: str,
    model: str,
    *,
    key_variable: str | None = None,
    template: str = "{prompt}",
    system: str | None = None,
    temperature: float = TEMPERATURE,
    top_p: float = TOP_P,
    max_new_tokens: int | None = None,
    score_cut_off: bool = False,
    thinking: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    workers: int = 8,
    log_file: Path | str | None = None,
) -> Model:
    """A chat model behind an OpenAI-compatible server. A request raises once its retries fail.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable with the key. Only OpenAI's API has a default.
        template: A text with `{prompt}` in it, such as an instruction or examples.
        system: A system message.
        temperature: 0 is greedy. The default gives way on a server that takes only its own.
        top_p: The share of the probability that is sampled from. Likewise.
        max_new_tokens: The longest reply: 1,024 by default, or 100 with `score_cut_off`.
        score_cut_off: Score the beginning of a longer answer, and do not leave its pair out.
        thinking: Whether a reasoning model thinks. By default the server decides.
        chat_template_kwargs: Variables for the server's chat template.
        extra_body: More fields for each request.
        workers: Requests at once. If both models are servers, they share the larger number.
        log_file: Each request and its raw response are appended to it.
    """
    options = GenerationOptions(template, temperature, top_p, max_new_tokens, score_cut_off)
    check_limit("workers", check_int("workers", workers), MOST_WORKERS)
    require_extra("openai", package="bsa-audit", extra="endpoint")
    from offprints.shared.lm.client import ChatClient

    is_chosen = {"temperature": temperature != TEMPERATURE, "top_p": top_p not in (TOP_P, 1)}
    client = ChatClient(
        url,
        model,
        key_variable=key_variable,
        system=system,
        thinking=thinking,
        chat_template_kwargs=chat_template_kwargs,
        extra_body=extra_body,
        required=[name for name in is_chosen if is_chosen[name]],
        workers=workers,
        log_file=log_file,
    )

    def replies(prompts: list[str], _seed: int) -> list[Reply]:
        found = client.ask_all(
            list(map(options.message, prompts)),
            max_tokens=options.max_tokens,
            temperature=temperature,
            top_p=top_p,
        )
        return list(map(options.as_scored, found))

    return Responder(replies, workers)
