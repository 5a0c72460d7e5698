"""Editors: a function, a model in this process, or a model behind a server."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError, require_extra
from offprints.shared.exports import public
from offprints.shared.lm.chat import Reply

from ._request import Request


@public
class LocalEditor:
    """A Hugging Face chat model as the editor.

    Args:
        model: A model name or folder, or a causal language model in memory.
        tokenizer: Its tokenizer, with a chat template. A name or folder brings its own.
        max_new_tokens: The longest reply. A longer one counts as cut off.
        temperature: 0 is greedy.
        batch_size: How many edits are generated at once.
        trust_remote_code: Run the Python code that comes with a named model.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_new_tokens: int = 1024,
        temperature: float = 0.0,
        batch_size: int = 8,
        trust_remote_code: bool = False,
    ) -> None:
        from offprints.shared import lm

        _check_generation(max_new_tokens, temperature, batch_size=batch_size)
        self._model, self._trust = model, {"trust_remote_code": trust_remote_code}
        self._options = {"max_tokens": max_new_tokens, "temperature": temperature}
        name = model.config.name_or_path if hasattr(model, "config") else str(model)
        if tokenizer is None and not name:
            raise InputError("This model has no name to load its tokenizer by. Give `tokenizer`.")
        self._tokenizer = lm.load_tokenizer(name, **self._trust) if tokenizer is None else tokenizer
        if not self._tokenizer.chat_template:
            raise InputError(f"{name or 'The editor'} has no chat template. Use a chat model.")
        if self._tokenizer.pad_token is None:
            raise InputError("The tokenizer has no `pad_token`. Set it, to its `eos_token` say.")
        self._batch_size = batch_size
        self._key = ("local", name, lm.files_stamp(name) if name else None, temperature)

    def _ask(self, instructions: Sequence[str], seed: int) -> list[Reply]:
        from offprints.shared import lm

        if not hasattr(self._model, "config"):  # Only now, as the cache may hold every edit.
            device = lm.best_device()
            dtype = "float32" if device.type == "cpu" else "auto"
            self._model = lm.load_causal_lm(str(self._model), dtype=dtype, **self._trust).to(device)
        options: dict[str, Any] = self._options
        return lm.reply(self._model, self._tokenizer, instructions, seed=seed, **options)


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

        _check_generation(max_new_tokens, temperature)
        self._endpoint = Endpoint(
            url, model, key_variable=key_variable, retries=retries, timeout=timeout
        )
        self._options: dict[str, Any] = {"max_tokens": max_new_tokens, "temperature": temperature}
        self._key = ("endpoint", model, temperature)  # Not the URL: a server may change its port.

    def _ask(self, instructions: Sequence[str]) -> list[Reply]:
        return [self._endpoint(instruction, **self._options) for instruction in instructions]


AnyEditor = LocalEditor | EndpointEditor | Callable[[str], str] | Callable[[str, str, str], str]


@dataclass(frozen=True)
class Editor:
    """Any editor, as bridging sees it.

    Attributes:
        ask: Answers up to `batch_size` requests.
        key: Tells its replies from another editor's in a cache.
        workers: How many calls may run at once.
        max_new_tokens: The longest reply, if there is a limit.
    """

    ask: Callable[[Sequence[Request]], list[Reply]]
    key: object
    batch_size: int = 1
    workers: int = 1
    max_new_tokens: int = 0


def as_editor(
    editor: AnyEditor, *, template: str, name: str | None, workers: int | None, seed: int
) -> Editor:
    """Put what a user gave behind one interface."""

    def worded(requests: Sequence[Request]) -> list[str]:
        return [request.instruction(template) for request in requests]

    if workers is not None and workers < 1:
        raise InputError(f"`workers` is {workers}. Use 1 or more.")
    if isinstance(editor, LocalEditor | EndpointEditor):
        key, limit = (name, editor._key, template), int(editor._options["max_tokens"])
        if isinstance(editor, EndpointEditor):
            return Editor(lambda batch: editor._ask(worded(batch)), key, 1, workers or 4, limit)
        if workers not in (None, 1):
            raise InputError("A local model takes no `workers`. Raise its batch size instead.")
        size = editor._batch_size
        return Editor(lambda batch: editor._ask(worded(batch), seed), key, size, 1, limit)

    function: Any = editor
    takes_texts = _takes_texts(function)

    def ask(batch: Sequence[Request]) -> list[Reply]:
        (request,) = batch
        texts = [request.prompt, request.chosen, request.rejected] if takes_texts else worded(batch)
        text = function(*texts)
        if text is not None and not isinstance(text, str):
            raise InputError(f"The editor returned {text!r:.60}. It must return the edit as text.")
        return [Reply(text or "")]

    return Editor(ask, (name, "function", template), workers=workers or 1)


def _takes_texts(function: Any) -> bool:
    """Whether a function takes the three texts of a pair, and not one instruction."""
    if callable(function) and not hasattr(function, "forward"):  # Not a model or a pipeline.
        for count in (1, 3):
            try:
                inspect.signature(function).bind(*[""] * count)
            except TypeError:
                continue
            except ValueError:  # A built-in with no signature.
                return False
            return count == 3
    raise InputError(
        f"The editor is a {type(function).__name__} that cannot be used. Give a LocalEditor, an "
        "EndpointEditor, or a function of (instruction) or of (prompt, chosen, rejected)."
    )


def _check_generation(max_new_tokens: int, temperature: float, batch_size: int = 1) -> None:
    for name, value in (("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
        if value < 1:
            raise InputError(f"`{name}` is {value}. Use 1 or more.")
    if not 0 <= temperature < math.inf:
        raise InputError(f"`temperature` is {temperature}, but it must be finite and 0 or more.")
