"""Get each request answered once: from the cache, or from the editor and then into the cache."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.identity import Identity
from offprints.shared.lm.chat import Reply
from offprints.shared.threads import as_completed

from .reply_store import ReplyStore
from .request import Request

logger = logging.getLogger(__name__)


# If this many consecutive requests fail, the editor is taken to be broken and the run stops.
MAX_CONSECUTIVE_FAILURES = 5


@dataclass(frozen=True)
class Editor:
    """One interface for a function, a local model or an endpoint that edits answers.

    Attributes:
        ask: Answers up to `batch_size` requests.
        identify: Gives what tells its replies from another editor's in a cache. If that is not
            complete, the editor can change unseen, and its replies are kept only for resuming.
        workers: How many calls may run at once.
        max_new_tokens: The longest reply, if there is a limit.
        chat: The settings of a model's chat template or server. A function has none.
        is_search: Whether it searches with the verifier, and so reads whole rows.
    """

    ask: Callable[[Sequence[Request]], list[Reply]]
    identify: Callable[[], Identity]
    batch_size: int = 1
    workers: int = 1
    max_new_tokens: int = 0
    chat: Mapping[str, Any] | None = None
    is_search: bool = False


def collect_replies(
    requests: Mapping[Request, Reply | None], editor: Editor, store: ReplyStore
) -> Generator[tuple[Request, Reply | None]]:
    """Yield each request with its reply, or with None if the editor raised an error.

    Args:
        requests: Each with its cached reply, or None. The cached ones are yielded first.
        editor: Is asked for the others.
        store: Keeps each new reply as it arrives.
    """
    yield from ((request, reply) for request, reply in requests.items() if reply)
    ordered = list(requests)
    pending = [position for position, request in enumerate(ordered) if not requests[request]]

    def ask(positions: list[int]) -> list[Reply] | Exception:
        batch = [ordered[position] for position in positions]
        try:
            replies = editor.ask(batch)
        except InputError:
            raise
        except Exception as error:
            return error
        for request, reply in zip(batch, replies, strict=True):
            store.put(request, reply)  # Here, so that an edit under way at an interrupt is kept.
        return replies

    size = editor.batch_size
    batches = [pending[start : start + size] for start in range(0, len(pending), size)]
    failed: set[int] = set()
    with closing(as_completed(ask, batches, editor.workers)) as outcomes:
        for index, outcome in outcomes:
            positions = batches[index]
            if not isinstance(outcome, Exception):
                yield from zip((ordered[position] for position in positions), outcome, strict=True)
                continue
            cause = f"{type(outcome).__name__}: {first_line(outcome).rstrip('.')}"
            is_first = not failed
            failed.update(positions)
            if _has_consecutive(
                failed, positions[-1], min(MAX_CONSECUTIVE_FAILURES, len(requests))
            ):
                kept = " Finished edits are in the cache." if store.cache else ""
                raise InputError(f"The editor keeps failing ({cause}).{kept}") from outcome
            if is_first:
                logger.warning("The editor failed (%s). Such rows keep their pair.", cause)
            yield from ((ordered[position], None) for position in positions)


def _has_consecutive(members: set[int], around: int, length: int) -> bool:
    """Whether `members` holds `length` consecutive integers, one of which is `around`."""
    starts = range(around - length + 1, around + 1)
    return any(members.issuperset(range(start, start + length)) for start in starts)
