"""What the sandbox needs of a model, and the simplest one: a function from text to text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.identity import function_identity
from offprints.shared.lm.chat import Reply, split_reasoning

from .limits import check_size
from .outcome import Sample, sample_of
from .prompt import Prompt

_MOST_REQUESTS = 50_000


class Model(ABC):
    """A chooser: a local model, a server or a function.

    Attributes:
        samples: The replies drawn for each prompt, or None if the answers are scored.
        may_change: Whether its answers can change while its `identity` stays the same.
    """

    samples: int | None
    may_change = False

    @abstractmethod
    def identity(self) -> object:
        """For the cache's key: all that its answers depend on, apart from the prompt."""

    def about(self) -> dict[str, Any]:
        """Its settings, to store with a result."""
        return {}

    @abstractmethod
    def ask(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[Any]]]:
        """Each prompt, in any order, with its answers' log-probabilities or with its samples."""

    def check_size(self, prompts: Sequence[Prompt]) -> None:
        """Refuse work that is too large."""
        if (requests := len(prompts) * (self.samples or 1)) > _MOST_REQUESTS:
            raise InputError(
                f"This would take {requests:,} requests. Use fewer listings, queries or samples, "
                "or add --ignore-size."
            )


@public
class Function(Model):
    """Your own code as the chooser. Its replies are sampled and parsed.

    Args:
        function: From a message to the reply's text, or to a list of the names that it chose.
        samples: How often it is called with each message. Give 1 if it always says the same.
        version: Change it to keep an interrupted run from resuming, if something that the function
            calls has changed. Its own code, and the values that it refers to, count already.
    """

    may_change = True

    def __init__(
        self,
        function: Callable[[str], str | Sequence[str]],
        *,
        samples: int = 8,
        version: str | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"`function` is {function!r:.40}. Give a function of one message.")
        self.samples = check_size("samples", samples)
        self._function, self._version = function, version

    def identity(self) -> object:
        return "function", self._code_key, self._version, self.samples

    @cached_property
    def _code_key(self) -> str:
        return function_identity(self._function).key

    def ask(self, prompts: Sequence[Prompt]) -> Iterator[tuple[Prompt, list[Any]]]:
        for prompt in prompts:
            yield prompt, [self._reply(prompt) for _ in range(self.samples or 1)]

    def _reply(self, prompt: Prompt) -> Sample:
        reply = self._function(prompt.message)
        if isinstance(reply, str):
            return sample_of(Reply(split_reasoning(reply)[1]))
        if isinstance(reply, list | tuple) and all(isinstance(name, str) for name in reply):
            return list(reply)
        raise InputError(
            f"The function returned {reply!r:.40}. Return the reply's text, or a list of names."
        )
