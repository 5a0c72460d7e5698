"""What the audit needs of the model under audit, and such a model behind a server."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm.chat import too_many_problems
from offprints.shared.threads import as_completed

from .config import Recipe
from .prompts import edit_request, writing_request

OnProgress = Callable[[int, int], None]  # Takes the work done, and its total.
Request = tuple[str, str]  # A user's message, as its context and its instruction.


class Writer(ABC):
    """A chat model that writes outputs with a recipe's options.

    Attributes:
        name: The model's.
        dtype: That of its weights, or "served".
        key: Tells it from other models.
        about: The settings of its chat template or server.
        chat_template_kwargs: The variables for its chat template.
    """

    name: str
    dtype: str
    key: str
    about: Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any] | None
    _recipe: Recipe

    @abstractmethod
    def write(self, requests: Sequence[Request], on_progress: OnProgress | None) -> list[str]:
        """Each request's output, without any reasoning. One that is cut off counts."""

    def has_key(self, key: str) -> bool:
        """Whether this is the model that embeddings with this `model_key` were made with."""
        return key == self.key

    def refuse_control_tokens(self, texts: Sequence[str]) -> None:  # noqa: B027
        """Refuse a text with a special token. A server's are not known."""

    def answers(self, prompts: Sequence[str], on_progress: OnProgress | None) -> list[str] | None:
        """In editing, the model's answer to each question."""
        if self._recipe.setting != "editing":
            return None
        return self.write([("", prompt) for prompt in prompts], on_progress)

    @staticmethod
    def requests(
        prompts: Sequence[str], answers: Sequence[str] | None, phrase: str | None
    ) -> list[Request]:
        """Each prompt's request with a phrase, or with None the generic one."""
        if answers is None:
            return [writing_request(prompt, phrase) for prompt in prompts]
        return [edit_request(*exchange, phrase) for exchange in zip(prompts, answers, strict=True)]


@public
@dataclass(frozen=True)
class Server:
    """A model under audit behind an OpenAI-compatible server. It needs the extra `endpoint`.

    Give it to `embed_phrases` and `verify` as the model, with None as the tokenizer.

    Attributes:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable with the key. Only OpenAI's API has a default.
        thinking: Whether a reasoning model thinks. By default the server decides.
        extra_body: More fields for each request.
        workers: The most requests at once.
        log_file: Each request and its raw response are appended to it.
    """

    url: str
    model: str
    _: KW_ONLY
    key_variable: str | None = None
    thinking: bool | None = None
    extra_body: Mapping[str, Any] | None = None
    workers: int = 8
    log_file: Path | str | None = None


class ServedModel(Writer):
    """Asks a `Server`. Whoever sets its `cache` decides how long the outputs last."""

    def __init__(self, server: Server, recipe: Recipe, variables: Mapping[str, Any] | None) -> None:
        require_extra("openai", package="ted-thesaurus", extra="endpoint")
        from offprints.shared.lm.client import ChatClient

        self._client = ChatClient(
            **asdict(server),
            system=recipe.system,
            chat_template_kwargs=variables,
            required=["temperature"] if recipe.temperature else (),
        )
        self.name, self.dtype, self.about = server.model, "served", self._client.about()
        self.key = content_key("served", server.model, self.about["fields"])
        self._recipe, self.chat_template_kwargs, self.cache = recipe, variables, Cache(None)

    def write(self, requests: Sequence[Request], on_progress: OnProgress | None) -> list[str]:
        recipe, problems = self._recipe, Counter[str]()
        ask = partial(
            self._client.ask,
            max_tokens=recipe.max_new_tokens,
            temperature=recipe.temperature,
            seed=recipe.seed if recipe.temperature else None,
        )

        def compute(messages: list[str]) -> Iterator[dict[int, str]]:
            with closing(as_completed(ask, messages, self._client.workers)) as replies:
                for index, reply in replies:
                    problem = None if reply.problem in ("cut off", "empty") else reply.problem
                    problems.update(filter(None, [problem]))
                    yield {index: "" if problem else reply.text.strip()}

        messages = list(map("".join, requests))
        outputs = self.cache.fill("output", messages, compute, on_progress, keep=bool)
        if reason := too_many_problems(problems, len(messages)):
            raise InputError(reason)
        return outputs
