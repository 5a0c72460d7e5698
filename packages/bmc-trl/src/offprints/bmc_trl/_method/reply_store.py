"""Which of an editor's replies are kept, and for how long."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from offprints.shared.io.cache import Cache
from offprints.shared.io.identity import Identity
from offprints.shared.lm.chat import Reply

from .request import Request


@dataclass
class ReplyStore:
    """One editor's whole replies. One that is no answer is never kept.

    Attributes:
        has_errors: Set this if the editor failed on some requests. The run then is not finished.
    """

    cache: Cache | None
    editor_key: str
    max_new_tokens: int
    has_errors: bool = False

    def get(self, request: Request) -> Reply | None:
        """The stored reply, unless today's `max_new_tokens` might have cut it off."""
        stored = self.cache.get((self.editor_key, request.key)) if self.cache else None
        if stored and stored["max_new_tokens"] <= self.max_new_tokens:
            return Reply(stored["text"])
        return None

    def put(self, request: Request, reply: Reply) -> None:
        if self.cache and not reply.problem:
            stored = {"text": reply.text, "max_new_tokens": self.max_new_tokens}
            self.cache.put((self.editor_key, request.key), stored)


class _UnfinishedError(Exception):
    """Leaves `Cache.until_finished` without deleting its replies."""


@contextmanager
def open_store(
    cache: Cache | None,
    identify: Callable[[], Identity],
    max_new_tokens: int,
    requests: Sequence[Request],
) -> Generator[ReplyStore]:
    """The store for a run. An editor that can change unseen has it only until all is answered."""
    if cache is None:
        yield ReplyStore(None, "", max_new_tokens)
        return
    identity = identify()
    if identity.is_complete:
        yield ReplyStore(cache, identity.key, max_new_tokens)
        return
    keys = [request.key for request in requests]
    with (
        suppress(_UnfinishedError),
        cache.until_finished((identity.key, keys), is_audited=False) as unfinished,
    ):
        yield (store := ReplyStore(unfinished, identity.key, max_new_tokens))
        if store.has_errors:
            raise _UnfinishedError
