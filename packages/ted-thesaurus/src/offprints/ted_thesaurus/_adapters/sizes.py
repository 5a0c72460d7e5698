"""Batches, and the largest sizes that the functions and the flags take."""

from collections.abc import Sequence
from typing import Any

MESSAGES_A_CALL = 1000  # Of a chat function: enough that a server is seldom idle between calls.
MOST_BATCH_SIZE = 10**5
MOST_MESSAGES_AT_ONCE = 1024  # Each has a thread, if a server answers them.
MOST_NEW_TOKENS = 10**6
MOST_PAIRS = 10**7
MOST_VOTES = 1000


def batches(items: Sequence[Any], size: int) -> list[list[Any]]:
    """The items in order, `size` at a time."""
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
