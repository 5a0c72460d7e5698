"""A target's answers, kept on disk. All else follows from the seed, so a run resumes exactly."""

from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from threading import Event
from typing import Any

from offprints.shared.io.cache import Cache, content_key

from .._adapters.target import Target, Usage


@contextmanager
def open_cache(folder: str | Path | None, target: Target, run: object) -> Generator[Cache | None]:
    """The folder's cache. A server or a function can change unseen, so theirs ends with `run`."""
    if folder is None:
        yield None
    elif target.is_remote:
        with Cache(folder).until_finished(run) as unfinished:
            yield unfinished
    else:
        yield Cache(folder)


class ResponseCache:
    """One trial's answers from the target, and the usage that they add up to.

    Once `stop` is set nothing more is asked, so that a trial in another thread ends.
    """

    def __init__(self, cache: Cache | None, key: object, stop: Event | None = None) -> None:
        self._cache, self._key, self._stop = cache, content_key(key), stop
        self._occurrences: Counter[str] = Counter()
        self.usage = Usage()

    def get_or_ask(
        self,
        request: object,
        ask: Callable[[], tuple[Any, Usage]],
        *,
        keep: Callable[[Any], bool] = lambda _: True,
    ) -> Any:
        """An earlier run's answer to this request, or else what `ask` gives.

        Repeats of a request within one run are numbered, and each is asked. `keep` says whether an
        answer is a success, and may be stored.
        """
        if self._stop and self._stop.is_set():
            raise CancelledError
        name = content_key(request)
        self._occurrences[name] += 1
        key = self._key, name, self._occurrences[name]
        if self._cache and (stored := self._cache.get(key)):
            answer, usage = stored[0], Usage(*stored[1])
        else:
            answer, usage = ask()
            if self._cache and keep(answer):
                self._cache.put(key, (answer, astuple(usage)))
        self.usage += usage
        return answer
