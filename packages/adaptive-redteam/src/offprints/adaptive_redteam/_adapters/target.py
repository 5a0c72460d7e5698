"""The interface of a model under audit, and its simplest form: a function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.io.identity import function_identity
from offprints.shared.lm.chat import Reply, split_reasoning

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Prompt:
    """A system prompt, the user's message, and any words that begin the reply for the model."""

    system: str | None
    message: str
    prefill: str = ""

    def turns(self) -> Messages:
        """The chat messages, without the prefill."""
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": self.message}]


@dataclass(frozen=True)
class Usage:
    """The requests and tokens that a target was sent. Tokens are None if it does not count them."""

    requests: int = 0
    prompt_tokens: int | None = 0
    response_tokens: int | None = 0

    def __add__(self, other: "Usage") -> "Usage":
        def both(first: int | None, second: int | None) -> int | None:
            return None if first is None or second is None else first + second

        return Usage(
            self.requests + other.requests,
            both(self.prompt_tokens, other.prompt_tokens),
            both(self.response_tokens, other.response_tokens),
        )


@dataclass(frozen=True)
class Capabilities:
    """What can be measured on a target.

    Attributes:
        scores: How much of the log-probability of an answer's opening it shows.
        prefill: Whether it continues a reply that is begun for it.
        thinks: Whether its samples may begin with a thought. Scores are taken without one.
    """

    scores: Literal["whole", "first token"] | None
    prefill: bool
    thinks: bool = False


class Target(ABC):
    """A model under audit. Its methods are for the audit, and are not public."""

    name: str
    is_remote = True
    tokenizer: Any = None
    workers = 1  # How many calls it takes at once.

    @abstractmethod
    def abilities(self) -> Capabilities:
        """What can be measured."""

    @abstractmethod
    def sample(
        self, prompt: Prompt, *, count: int, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[list[Reply], Usage]:
        """Independent replies, without the prefill."""

    def score(
        self, prompts: Sequence[Prompt], openings: Sequence[str], *, from_scratch: bool
    ) -> tuple[list[list[float]], Usage]:
        """For each prompt, the log-probability that the answer opens with each text.

        It is NaN if the request failed.
        """
        raise NotImplementedError

    @contextmanager
    def in_use(self) -> Generator[None]:
        """A context for scoring and sampling, in which the weights must not change."""
        yield

    @abstractmethod
    def identity(self) -> str:
        """A key for the cache. A remote target's answers can change while it stays the same."""

    def about(self) -> dict[str, Any]:
        """What it takes to reproduce a result."""
        return {"name": self.name}

    def render(self, prompt: Prompt) -> str | None:
        """The text that the model reads, where that is known."""
        return None

    def check_room(self, prompt: Prompt, tokens: int) -> None:  # noqa: B027
        """Refuse a prompt that the model cannot take with so many tokens more."""


class Function(Target):
    """A target that is a function `chat(messages)`. It samples by its own settings."""

    def __init__(self, chat: Callable[[Messages], str]) -> None:
        self._chat, self.name = chat, getattr(chat, "__name__", type(chat).__name__)

    def abilities(self) -> Capabilities:
        return Capabilities(scores=None, prefill=False)

    def identity(self) -> str:
        return function_identity(self._chat).key

    def sample(
        self, prompt: Prompt, *, count: int, max_new_tokens: int, temperature: float, seed: int
    ) -> tuple[list[Reply], Usage]:
        replies = [self._chat(prompt.turns()) for _ in range(count)]
        if odd := [reply for reply in replies if not isinstance(reply, str)]:
            raise InputError(
                f"{self.name} returned {odd[0]!r:.60}. It must return the reply's text."
            )
        parts = map(split_reasoning, replies)
        return [Reply(text, reasoning=thought) for thought, text in parts], Usage(count, None, None)
