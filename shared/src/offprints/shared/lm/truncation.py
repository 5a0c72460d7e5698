"""Notice from a server's counts of tokens that its model read only a part of a prompt."""

import math
import threading
from collections.abc import Callable
from typing import Any

from .chat import Turns

# No server has so small a context, and no tokenizer packs so many bytes into a token.
_SMALLEST_CONTEXT, _MOST_BYTES_A_TOKEN = 200, 10
_THINNER = 0.7  # A prompt with this share of the usual tokens a byte is looked into.

Count = Callable[[Turns], int]  # A server's count of a conversation's tokens, or 0 if it has none.


class TruncationCheck:
    """Remembers what one server has been seen to read whole, so that few prompts need a check."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes = self._tokens = 0.0  # Of the longest prompt that is known to fit.
        self._density = 0.0  # The fewest tokens a byte among the long ones that were whole.

    def is_truncated(self, turns: Turns, tokens: int, count: Count) -> bool:
        """Whether a conversation that the server counted as `tokens` has lost some of its text.

        Servers cut in many ways: to the limit, to half of it, in blocks, or a message at a time.
        After any of them, the counts of the two halves of the text no longer add up to the whole's.
        """
        size = sum(len(text.encode(errors="replace")) for text in _texts(turns))
        with self._lock:
            is_thin = (
                tokens < _THINNER * self._density * size or tokens * _MOST_BYTES_A_TOKEN < size
            )
            is_short = size < _SMALLEST_CONTEXT * (1 if self._density else _MOST_BYTES_A_TOKEN)
            is_known = size <= self._bytes and tokens <= self._tokens
            is_suspect = (is_thin and not is_short) or (
                tokens >= _SMALLEST_CONTEXT and not is_known
            )
            if not (tokens and size and is_suspect):
                return False
            if not _adds_up(turns, tokens, count):
                return True
            self._density = min(self._density or math.inf, tokens / size)
            if not is_known:
                self._look_ahead(turns, size, tokens, count)
            return False

    def _look_ahead(self, turns: Turns, size: int, tokens: int, count: Count) -> None:
        """Try a longer prompt, so that the next few that are a little longer need no check."""
        words = tokens // 2 // len(turns) + 1
        longer = count(_edited(turns, lambda text: text + " a" * words))
        if not longer:  # It was rejected, so this server does not truncate.
            self._bytes = self._tokens = math.inf
        else:
            scale = max(1, (longer - 1) / tokens)
            self._bytes, self._tokens = (
                max(self._bytes, size * scale),
                max(self._tokens, tokens * scale),
            )


def drops_system_message(turns: Turns, tokens: int, count: Count) -> bool:
    """Whether the count follows the length of the user's message, and not the system message's."""

    def grown(role: str) -> int:
        return count(_edited(turns, lambda text: text + " a" * 16, role))

    return grown("system") == tokens < grown("user")


def _adds_up(turns: Turns, tokens: int, count: Count) -> bool:
    frame = count(_edited(turns, lambda _: "a"))
    first = count(_edited(turns, lambda text: text[: len(text) // 2]))
    second = count(_edited(turns, lambda text: text[len(text) // 2 :]))
    if not (frame and first and second):
        return True
    words = sum(len(text.split()) for text in _texts(turns))
    slack = 8 * len(turns)  # A cut can split a token.
    return abs(first + second - frame - tokens) <= slack and tokens - frame + slack >= words / 2


def _texts(turns: Turns) -> list[str]:
    return [turn["content"] for turn in turns if _is_given_text(turn)]


def _is_given_text(turn: Any) -> bool:
    """Templates may shorten the assistant's earlier turns themselves."""
    return isinstance(turn.get("content"), str) and turn["role"] != "assistant"


def _edited(turns: Turns, edit: Callable[[str], str], role: str | None = None) -> list[Any]:
    """The turns with their texts edited: all, or those of one role."""
    return [
        {**turn, "content": edit(turn["content"]) or "a"}
        if _is_given_text(turn) and role in (None, turn["role"])
        else turn
        for turn in turns
    ]
