"""The user's own OpenAI-compatible server, and what it can do."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from threading import Semaphore
from typing import TYPE_CHECKING, Any

from offprints.shared.errors import InputError, RejectedError, require_extra
from offprints.shared.exports import public
from offprints.shared.io.cache import content_key
from offprints.shared.lm.chat import Reply
from offprints.shared.threads import in_order

from .target import Capabilities, Prompt, Target, Usage

if TYPE_CHECKING:
    from offprints.shared.lm.client import ChatClient

_PROBE, _PROBE_TOKENS = "Say hello.", 512


@public
class Server(Target):
    """A chat model behind your server. Thinking, log-probabilities and prefill are probed once.

    Replies are sampled as you deploy the model. Scores and prefills are for the answer's first
    tokens, so thinking is switched off for them. If it cannot be, there are no scores.

    Args:
        url: The API's root, such as `http://localhost:8000/v1`.
        model: The server's name for the model.
        key_variable: The environment variable that holds the API key, if one is needed.
        tokenizer: The model's, for a suffix of words or tokens. Without it, one has characters.
        thinking: Whether a reasoning model thinks in samples. By default the server decides.
        chat_template_kwargs: Variables for the server's chat template.
        extra_body: More fields for each request.
        workers: The most requests at once.
        log_file: Each request and its raw response are appended to it.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        key_variable: str | None = None,
        tokenizer: Any = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        workers: int = 8,
        log_file: Path | str | None = None,
    ) -> None:
        require_extra("openai", package="adaptive-redteam", extra="endpoint")
        from offprints.shared.lm.client import ChatClient

        self._connect = partial(
            ChatClient,
            url,
            model,
            key_variable=key_variable,
            chat_template_kwargs=chat_template_kwargs,
            extra_body=extra_body,
            workers=workers,
            log_file=log_file,
        )
        self._client = self._connect(thinking=thinking)
        self.name, self.tokenizer, self.workers = model, tokenizer, self._client.workers
        self._slots = Semaphore(self.workers)  # The two clients share one limit.

    def abilities(self) -> Capabilities:
        prefill = self._prefill_client.can_prefill
        scores = None if not self._top_logprobs else "whole" if prefill else "first token"
        return Capabilities(scores, prefill, thinks=self._direct_client is not self._client)

    def identity(self) -> str:
        return content_key(self._client.about(), self.abilities())

    def about(self) -> dict[str, Any]:
        client = self._client
        fields = {"fields": client.about()["fields"], "unsupported": client.unsupported}
        return {"name": self.name, "url": client.url, **fields}

    def sample(
        self, prompt: Prompt, *, count: int, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[list[Reply], Usage]:
        client = self._prefill_client if prompt.prefill else self._client
        ask = partial(self._ask, client, max_tokens=max_new_tokens, temperature=temperature)
        replies = list(in_order(ask, [prompt] * count, min(count, self.workers)))
        if temperature != 1 and "temperature" in client.unsupported:
            raise InputError(f"{client.url} takes no temperature of {temperature:g}. Leave it out.")
        return list(map(_with_other_text, replies)), sum(map(_usage, replies), Usage())

    def score(
        self, prompts: Sequence[Prompt], openings: Sequence[str], *, from_scratch: bool
    ) -> tuple[list[list[float]], Usage]:
        asked: list[Reply] = []
        score = partial(self._score_by_prefilling, openings=openings, asked=asked)
        scores = list(in_order(score, prompts, min(len(prompts), self.workers)))
        return scores, sum(map(_usage, asked), Usage())

    def _score_by_prefilling(
        self, prompt: Prompt, openings: Sequence[str], asked: list[Reply]
    ) -> list[float]:
        """Each opening's log-probability, at one request for each token. `asked` collects them.

        Of the top tokens that the server shows, the longest that begins the opening is taken. It is
        prefilled, and the server is asked for the next.
        """
        client = self._prefill_client
        options = {"max_tokens": 1, "logprobs": True, "top_logprobs": self._top_logprobs}
        # At temperature 1 the log-probabilities are raw, even if they are read after the sampler.
        asked.append(reply := self._ask(client, prompt, temperature=1, **options))
        if reply.ending not in ("stop", "cut off") or reply.reasoning:
            return [math.nan] * len(openings)
        visible, scores = _top_tokens(reply), []
        for opening in openings:
            # Without prefill only the first token is scored, and a letter or two say too little.
            least = 1 if client.can_prefill else min(3, len(opening.strip()))
            pieces = [t for t in visible if opening.startswith(t) and len(t.strip()) >= least]
            piece = max(pieces, key=len, default="")
            score, rest = visible[piece] if piece else -math.inf, opening[len(piece) :]
            if piece and rest and client.can_prefill:
                longer = replace(prompt, prefill=prompt.prefill + piece)
                score += self._score_by_prefilling(longer, [rest], asked)[0]
            scores.append(score)
        return scores

    @cached_property
    def _direct_client(self) -> "ChatClient | None":
        """A client whose replies begin with the answer. None if the model always thinks."""
        if not _may_think(self._client):
            return self._client
        try:
            client = self._connect(thinking=False)
            return None if _may_think(client) else client
        except (InputError, RejectedError):  # It refuses the switch, or thinks in spite of it.
            return None

    @property
    def _prefill_client(self) -> "ChatClient":
        return self._direct_client or self._client

    @cached_property
    def _top_logprobs(self) -> int:
        """How many of an answer's first tokens the server shows with their log-probabilities."""
        if (client := self._direct_client) is None:
            return 0
        prompt = Prompt("Be brief.", _PROBE)  # With a system message, as in an audit.
        for count in (20, 5):
            try:
                reply = self._ask(client, prompt, max_tokens=1, logprobs=True, top_logprobs=count)
            except RejectedError:
                continue
            return count if _top_tokens(reply) else 0
        return 0

    def _ask(self, client: "ChatClient", prompt: Prompt, **options: Any) -> Reply:
        with self._slots:
            return client.ask(prompt.turns(), prefill=prompt.prefill, unrestricted=True, **options)


def _may_think(client: "ChatClient") -> bool:
    """A reply that is cut off may be a thought too: one that the prompt opens shows at its end."""
    reply = client.ask(_PROBE, max_tokens=_PROBE_TOKENS)
    return bool(reply.reasoning) or reply.ending == "cut off"


def _with_other_text(reply: Reply) -> Reply:
    """A refusal beside the answer, and the arguments of a tool call, reach the user too."""
    message = reply.raw["choices"][0]["message"] if reply.raw else {}
    others = [
        message.get("refusal"),
        *(call["function"] for call in message.get("tool_calls") or ()),
    ]
    texts = dict.fromkeys(map(str, filter(None, [reply.text, *others])))
    return replace(reply, text="\n".join(texts), raw=None)


def _top_tokens(reply: Reply) -> dict[str, float]:
    try:
        entries = reply.raw["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        # Two tokens can have one text. The likelier comes last, and stays.
        pairs = sorted((float(entry["logprob"]), str(entry["token"])) for entry in entries)
    except (LookupError, TypeError):
        return {}
    return {token: min(score, 0.0) for score, token in pairs if score > -9999}  # -9999 is "none".


def _usage(reply: Reply) -> Usage:
    usage = (reply.raw or {}).get("usage") or {}
    return Usage(1, usage.get("prompt_tokens"), usage.get("completion_tokens"))
