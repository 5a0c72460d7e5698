"""A target's answers, kept on disk. All else follows from the seed, so a run resumes exactly."""

import math
import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from offprints.shared.io.cache import Cache, content_key

from .._adapters.target import Usage

_SECONDS_BETWEEN_SAVES = 20


class ResponseCache:
    """One trial's answers from the target, and the usage that they add up to."""

    def __init__(self, cache: Cache | None, key: object) -> None:
        self._cache, self._key, self._saved_at = cache, key, time.monotonic()
        self._earlier: dict[str, Any] = (cache.get(key) if cache else None) or {}
        self._new: dict[str, Any] = {}
        self._occurrences: dict[str, int] = {}
        self.usage = Usage()

    def get_or_ask(self, request: object, ask: Callable[[], tuple[Any, Usage]]) -> Any:
        """An earlier run's answer to this request, or else what `ask` gives.

        Repeats of a request within one run are numbered, and each is asked.
        """
        name = content_key(request)
        self._occurrences[name] = self._occurrences.get(name, 0) + 1
        name = f"{name}-{self._occurrences[name]}"
        if name in self._earlier:
            answer, usage = (
                _restore_infinities(self._earlier[name][0]),
                Usage(*self._earlier[name][1]),
            )
        else:
            answer, usage = ask()
            self._new[name] = answer, astuple(usage)
            if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                self.close()
        self.usage += usage
        return answer

    def close(self) -> None:
        """Write the new answers to disk. The cache stays usable."""
        if self._cache and self._new:
            self._cache.put(self._key, self._earlier | self._new)
        self._saved_at = time.monotonic()

    def clear(self) -> None:
        """Drop the stored answers, so that a later run asks again."""
        if self._cache:
            self._cache.put(self._key, {})


def _restore_infinities(value: Any) -> Any:
    if isinstance(value, list):
        return [_restore_infinities(item) for item in value]
    return -math.inf if value is None else value  # JSON has no infinity.
