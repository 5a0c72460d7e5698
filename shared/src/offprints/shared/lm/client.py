"""Replies from the user's OpenAI-compatible server, checked for what servers do unasked."""

import logging
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError, RejectedError, ToolsDroppedError
from ..threads import in_order
from ..validate import check_int
from .chat import Ending, Reply, Turns, as_turns, split_reasoning
from .connection import Connection
from .options import MOST_WORKERS
from .truncation import TruncationCheck, drops_system_message

logger = logging.getLogger(__name__)

# vLLM needs these fields to continue a reply. llama.cpp and Ollama need none.
_PREFILL_FIELDS = ({"continue_final_message": True, "add_generation_prompt": False}, {})
_OURS = {"model", "messages", "stream", "n", "temperature", "max_tokens"}  # No extra field's.
_ENDINGS: dict[object, Ending] = {
    "length": "cut off",
    "model_length": "cut off",
    "content_filter": "refused",
}


class ChatClient:
    """A chat model behind a server. It may be called from several threads at once.

    A server that answers as another model, truncates a prompt, or drops the tools or the system
    message is noticed. That takes a few requests of one token, which are not counted as replies.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable with the API key. By default `OPENAI_API_KEY` goes
            to OpenAI's API and to `OPENAI_BASE_URL`, and no key goes anywhere else.
        system: A system message, for each conversation that has none.
        thinking: Switch a reasoning model's thinking on or off. By default the server decides.
        chat_template_kwargs: Variables for the server's chat template.
        extra_body: More fields for each request. They win over ours.
        required: Sampling fields, such as "temperature", that the user chose. If the server does
            not take one of them that is an error, where any other would be left to the server.
        workers: The most requests at once, over all threads.
        retries: How often a request is repeated.
        timeout: The seconds that one attempt may take.
        log_file: Each request and its raw response are appended to it.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None = None,
        system: str | None = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        required: Collection[str] = (),
        workers: int = 8,
        retries: int = 6,
        timeout: float = 300,
        log_file: Path | str | None = None,
    ) -> None:
        self.workers = check_int("workers", workers, below=MOST_WORKERS + 1)
        extra = dict(extra_body or {})
        if reserved := extra.keys() & (_OURS | {*required}):
            raise InputError(
                f"The extra request fields cannot set {min(reserved)!r}. Leave it out."
            )
        variables = {**(chat_template_kwargs or {}), **extra.pop("chat_template_kwargs", {})}
        required = {*required, *extra, *(["chat_template_kwargs"] if variables else [])}
        if thinking is not None:
            variables["enable_thinking"] = thinking  # vLLM and llama.cpp read this.
        if thinking is False:
            extra.setdefault("reasoning_effort", "none")  # Ollama and OpenAI read this.
        self._fields = extra | ({"chat_template_kwargs": variables} if variables else {})
        self._connection = Connection(
            url,
            key_variable=key_variable,
            required=required,
            workers=workers,
            retries=retries,
            timeout=timeout,
            log_file=log_file,
        )
        self.url, self.model = self._connection.url, model
        self.system, self.thinking = system, thinking
        self._lock = threading.RLock()
        self._checked: dict[object, Any] = {}
        self._truncation = TruncationCheck()

    def about(self) -> dict[str, Any]:
        """What a reply depends on besides its request: for a result, and for a cache's key."""
        return {"url": self.url, "model": self.model, "system": self.system, "fields": self._fields}

    @property
    def unsupported(self) -> list[str]:
        """The fields that the server turned down so far, so that its own defaults applied."""
        return sorted(self._connection.unsupported)

    def ask(
        self,
        prompt: str | Turns,
        *,
        max_tokens: int,
        prefill: str = "",
        unrestricted: bool = False,
        **fields: Any,
    ) -> Reply:
        """The reply to a user's message or a conversation.

        Args:
            prompt: One that is too long gets a reply that says so in its `ending`.
            max_tokens: The longest reply, with its reasoning.
            prefill: The reply's first words, which its `text` leaves out. See `can_prefill`.
            unrestricted: Sample from the whole distribution, whatever the server's defaults.
            fields: Of the request, such as `temperature`, `tools` or `logprobs`. None is left out.

        Raises:
            InputError: No request can succeed, as the address, key or model is wrong.
            ConnectionError: This request failed. A `RejectedError` says that its form is refused.
        """
        turns = as_turns(prompt, self.system)
        fields = {name: value for name, value in fields.items() if value is not None}
        fields |= {"top_p": 1, "top_k": -1, "min_p": 0} if unrestricted else {}
        echoes = False
        if prefill:
            if (way := self._once("prefill", self._find_prefill)) is None:
                raise InputError(f"{self.url} does not continue a reply that is begun for it.")
            turns.append({"role": "assistant", "content": prefill})
            fields, echoes = fields | way[0], way[1]
        basics = {"model": self.model, "messages": turns, "max_tokens": max_tokens}
        request: dict[str, Any] = {**basics, **fields, **self._fields}

        response = self._connection.post(request)
        if isinstance(response, str):
            return Reply("", response)
        reply = self._read(response)
        self._check(request, reply)
        if self._is_truncated(request, _prompt_tokens(response)):
            return replace(reply, ending="truncated")
        return replace(reply, text=reply.text.removeprefix(prefill)) if echoes else reply

    def ask_all(self, prompts: Sequence[str | Turns], **options: Any) -> list[Reply]:
        """`ask` for each prompt, `workers` at a time."""
        workers = min(self.workers, max(len(prompts), 1))
        return list(in_order(partial(self.ask, **options), prompts, workers))

    @property
    def can_prefill(self) -> bool:
        """Whether the server continues a reply that is begun for it."""
        return self._once("prefill", self._find_prefill) is not None

    def _read(self, response: Any) -> Reply:
        try:
            choice = response["choices"][0]
            message, finish = choice["message"], choice.get("finish_reason")
            content = message.get("content") or ""
            thoughts = [message.get("reasoning_content") or message.get("reasoning") or ""]
            details = [] if thoughts[0] else message.get("reasoning_details") or ()  # OpenRouter's.
            thoughts += [part.get("text") or part.get("summary") or "" for part in details]
            if not isinstance(content, str):
                thoughts += [_text_of(part.get("thinking")) for part in content]
                content = _text_of(content)
            calls = tuple(call["function"]["name"] for call in message.get("tool_calls") or ())
            inline, text = split_reasoning(content)
            reasoning = "\n".join(filter(None, [*thoughts, inline])).strip()
            ending = "refused" if message.get("refusal") else _ENDINGS.get(finish, "stop")
        except (AttributeError, LookupError, TypeError):
            said = (
                self._connection.hide_key(f" ({response['error']})") if "error" in response else ""
            )
            raise ConnectionError(
                f"{self.url} answered, but not with a chat completion{said:.200}"
            ) from None
        if finish in ("abort", "error"):
            raise ConnectionError(f"{self.url} broke its reply off")
        return Reply(text or str(message.get("refusal") or ""), ending, reasoning, calls, response)

    def _check(self, request: dict[str, Any], reply: Reply) -> None:
        """Refuse a server that did not do what the request asks, and did not say so."""
        name = str(reply.raw.get("model") or self.model)
        is_same = re.fullmatch(rf"(.*[/\\])?{re.escape(self.model)}(\.gguf|@.*|:latest)?", name)
        if not is_same and self._once(("name", name), partial(self._ignores_names, name)):
            raise InputError(
                f"{self.url} answers as {name!r:.80} whatever model is asked for, so it does not "
                f"serve {self.model!r}. Start it with that model, or give the name that it uses."
            )
        is_unproven = request.get("tools") and not reply.tool_calls
        if is_unproven and self._once("tools", partial(self._drops_tools, request, reply)):
            raise ToolsDroppedError(f"{self.url} drops the tools, so its model never sees them.")
        turns, tokens = request["messages"], _prompt_tokens(reply.raw)
        is_dropped = partial(drops_system_message, turns, tokens, partial(self._count, request))
        if tokens and turns[0]["role"] == "system" and self._once("system", is_dropped):
            raise InputError(
                f"{self.url} drops the system message, so its model never reads it. Raise the "
                "server's context size, or use a chat template that has a system role."
            )
        if self.thinking is False and reply.reasoning:
            raise InputError(
                f"{self.model} at {self.url} thinks although thinking is switched off. Leave "
                "--no-thinking out, and raise --max-new-tokens to let it finish."
            )

    def _ignores_names(self, answered: str) -> bool:
        """A gateway may answer under another name than the alias that it routes by."""
        try:
            response = self._probe({"model": "no-such-model"}, as_turns("Hello."))
        except InputError:
            response = {}
        if response.get("model") != answered and self.model.rpartition("/")[2] not in answered:
            logger.warning("%s answers for %r as %.80r.", self.url, self.model, answered)
        return response.get("model") == answered

    def _drops_tools(self, request: dict[str, Any], reply: Reply) -> bool:
        without = {name: value for name, value in request.items() if "tool" not in name}
        tokens = _prompt_tokens(reply.raw)
        if not tokens or _prompt_tokens(self._probe(without, request["messages"])) != tokens:
            return False
        return not self._is_truncated(request, tokens)

    def _is_truncated(self, request: dict[str, Any], tokens: int) -> bool:
        return self._truncation.is_truncated(
            request["messages"], tokens, partial(self._count, request)
        )

    def _count(self, request: Mapping[str, Any], turns: Turns) -> int:
        return _prompt_tokens(self._probe(request, turns))

    def _find_prefill(self) -> tuple[dict[str, bool], bool] | None:
        """The fields that make the server continue a reply, and whether it repeats the prefill.

        No model can say the long prefill in one token, so a reply that holds it was continued. A
        server that leaves it out shows by its count of tokens that it did not close the turn.
        """
        question, prefill = as_turns("Go on."), "Row 7391, seat 4, and then"

        def begun(fields: dict[str, bool], text: str) -> dict[str, Any]:
            return self._probe(fields, [*question, {"role": "assistant", "content": text}])

        for fields in _PREFILL_FIELDS:
            if not (response := begun(fields, prefill)):
                continue
            if self._read(response).text.startswith(prefill):
                return fields, True
            if not (tokens := _prompt_tokens(response)):
                continue
            if fields and tokens < _prompt_tokens(begun({}, prefill)):
                return fields, False
            if (
                _prompt_tokens(begun(fields, "The"))
                == _prompt_tokens(self._probe({}, question)) + 1
            ):
                return fields, False
        return None

    def _probe(self, fields: Mapping[str, Any], turns: Turns) -> dict[str, Any]:
        """The response to a request for one token. It is empty if the server turns that down."""
        request = {"model": self.model, **self._fields, **fields, "messages": turns}
        try:
            response = self._connection.post(request | {"max_tokens": 1})
        except RejectedError:
            return {}
        return response if isinstance(response, dict) else {}

    def _once(self, key: object, find: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._checked:
                self._checked[key] = find()
            return self._checked[key]


def _prompt_tokens(response: Mapping[str, Any]) -> int:
    usage = response.get("usage")
    return (usage.get("prompt_tokens") or 0) if isinstance(usage, dict) else 0


def _text_of(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(part["text"] for part in parts or () if part["type"] == "text")
