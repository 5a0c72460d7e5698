"""The HTTP side of a chat client: keys, retries, fields that a server lacks, and the raw log."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import openai

from ..errors import InputError, RejectedError, UnreachableError, first_line
from .reply_log import ReplyLog

logger = logging.getLogger(__name__)

_OPENAI = "https://api.openai.com/v1"
_CONNECT_SECONDS = 4
# Fields that only some servers know, and standard ones that some models do not take.
_EXTENSIONS = {"top_k", "min_p", "chat_template_kwargs", "reasoning_effort"}
_SAMPLING = {"temperature", "top_p"}
_UNSUPPORTED = re.compile(
    r"(un|not )support|only the default|deprecated|cannot both", re.IGNORECASE
)
_TOO_LONG = re.compile(r"context.(length|size|window)|too long|maximum.{0,20}length", re.IGNORECASE)
_FILTERED = re.compile(r"content.(filter|policy|management)", re.IGNORECASE)
_LIMIT_TOO_HIGH = re.compile(r"is too large|[1-9]\d* (output tokens|in the completion)")


class Connection:
    """Posts requests to one `route` of a server. `ChatClient` describes the other arguments.

    Lost connections, timeouts, rate limits and server errors are retried, after the time that the
    server asks for or else a growing one. A request to wait for over two minutes is an error.

    Attributes:
        unsupported: The fields that the server has turned down, and that are no longer sent.
    """

    def __init__(
        self,
        url: str,
        *,
        key_variable: str | None,
        required: Collection[str],
        workers: int,
        retries: int,
        timeout: float,
        log_file: Path | str | None,
        route: str = "/chat/completions",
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

        self.url, self._route = _root(url), route
        is_openai = self.url in (_OPENAI, _root(os.environ.get("OPENAI_BASE_URL", _OPENAI)))
        self._key_variable = key_variable or ("OPENAI_API_KEY" if is_openai else "")
        self._key = os.environ.get(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"{self._key_variable} holds a character that no key has. Set it again."
            )
        self._client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", max_retries=retries, timeout=timeout
        )
        if not is_openai:  # The library takes these from OpenAI's environment variables too.
            self._client.organization = self._client.project = None
            self._client._custom_headers = {}
        self.unsupported: set[str] = set()
        self._required, self._limit_name = set(required), "max_tokens"
        self._log = None if log_file is None else ReplyLog(Path(log_file), hide=self._key)
        self._slots, self._lock = threading.Semaphore(workers), threading.Lock()
        self._reach_lock, self._was_reached = threading.Lock(), False
        self._next_try = 0.0

    def post(self, request: dict[str, Any]) -> dict[str, Any] | Literal["rejected", "refused"]:
        """The response as JSON, or a word for a prompt that is too long or is filtered."""
        self._check_reachable()
        request = {name: value for name, value in request.items() if name not in self.unsupported}
        if "max_completion_tokens" in request:
            request.pop("max_tokens", None)
        elif "max_tokens" in request:
            request[self._limit_name] = request.pop("max_tokens")
        try:
            with self._slots:
                response = self._client.post(self._route, body=request, cast_to=object)
        except openai.APIStatusError as error:
            self._record(request, error.status_code, self.hide_key(error.response.text))
            return self._recover(request, error)
        except openai.APITimeoutError:
            raise ConnectionError(f"{self.url} did not answer in time") from None
        except openai.APIConnectionError:
            raise self._unreachable() from None
        except json.JSONDecodeError:
            response = None
        self._record(request, 200, response)
        if not isinstance(response, dict):
            raise ConnectionError(f"{self.url} answered, but not with a chat completion")
        return response

    def _recover(self, request: dict[str, Any], error: openai.APIStatusError) -> Any:
        """Send a rejected request again in a form that the server takes, if there is one."""
        said = error.message
        if error.status_code == 413:
            return "rejected"
        if error.status_code not in (400, 422):
            raise self._explain(error) from None
        limits = request.keys() & {"max_tokens", "max_completion_tokens"}
        if limits and _LIMIT_TOO_HIGH.search(said):  # The server's own limit is the lower one.
            return self.post(_without(request, limits))
        if _FILTERED.search(said):
            return "refused"
        if _TOO_LONG.search(said):
            return "rejected"
        if "max_tokens" in request and "max_completion_tokens" in said:
            self._limit_name = "max_completion_tokens"
            return self.post(request)

        optional = request.keys() - self._required
        candidates = _EXTENSIONS | (_SAMPLING if _UNSUPPORTED.search(said) else set())
        named = {name for name in optional & candidates if name in said}
        if not (dropped := named or optional & _EXTENSIONS):
            raise self._explain(error) from None
        response = self.post(_without(request, dropped))
        with self._lock:
            for name in sorted(dropped & _SAMPLING - self.unsupported):
                logger.warning("%s takes no `%s`, so its own default applies.", self.url, name)
            self.unsupported = self.unsupported | dropped
        return response

    def _check_reachable(self) -> None:
        """Retries are for a server that was there. A wrong address is reported at once."""
        with self._reach_lock:
            if self._was_reached:
                return
            if time.monotonic() < self._next_try:  # Threads that waited do not each try again.
                raise self._unreachable()
            try:
                quick: Any = {"max_retries": 0, "timeout": _CONNECT_SECONDS}
                self._client.get("/models", cast_to=bytes, options=quick)
            except openai.APIError as error:
                if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):
                    self._next_try = time.monotonic() + 1
                    raise self._unreachable() from None
            self._was_reached = True

    def _unreachable(self) -> UnreachableError:
        return UnreachableError(f"{self.url} cannot be reached. Check that the server runs.")

    def _explain(self, error: openai.APIStatusError) -> Exception:
        is_own_url = self._route.startswith("http")
        url = self._route if is_own_url else self.url
        problem = f"{url} answered {error.status_code} ({self.hide_key(first_line(error)):.200})"
        if error.status_code in (401, 403) and self._key_variable:
            return InputError(f"{problem}. Check the key in {self._key_variable}.")
        if error.status_code in (401, 403):
            return InputError(f"{problem}. No key was sent: name its variable with --key-variable.")
        if error.status_code in (404, 405):
            cause = "the server has this route" if is_own_url else "the URL ends in /v1"
            return InputError(f"{problem}. Check the model's name, and that {cause}.")
        return (RejectedError if error.status_code in (400, 422) else ConnectionError)(problem)

    def hide_key(self, text: str) -> str:
        """A text without the API key, which some servers repeat."""
        return text.replace(self._key, "<key>") if self._key else text

    def _record(self, request: dict[str, Any], status: int, response: object) -> None:
        if self._log:
            self._log.add(self.url, request, status, response)


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/chat/completions")


def _without(request: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in request.items() if name not in names}
