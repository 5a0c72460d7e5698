"""Get each request answered once: from the cache, or from the editor and then into the cache."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.identity import Identity
from offprints.shared.lm.chat import Reply

from .reply_store import ReplyStore
from .request import Request

logger = logging.getLogger(__name__)

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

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
    """

    ask: Callable[[Sequence[Request]], list[Reply]]
    identify: Callable[[], Identity]
    batch_size: int = 1
    workers: int = 1
    max_new_tokens: int = 0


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

    def ask(positions: list[int]) -> tuple[list[int], list[Reply] | Exception]:
        batch = [ordered[position] for position in positions]
        try:
            replies = editor.ask(batch)
        except InputError:
            raise
        except Exception as error:
            return positions, error
        for request, reply in zip(batch, replies, strict=True):
            store.put(request, reply)  # Here, so that an edit under way at an interrupt is kept.
        return positions, replies

    size = editor.batch_size
    batches = [pending[start : start + size] for start in range(0, len(pending), size)]
    failed: set[int] = set()
    with closing(_as_completed(ask, batches, editor.workers)) as outcomes:
        for positions, outcome in outcomes:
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


def _as_completed(
    work: Callable[[Job], Outcome], jobs: Iterable[Job], workers: int
) -> Generator[Outcome]:
    """Run jobs in threads. None is queued ahead, so an interrupt waits only for running ones."""
    jobs = iter(jobs)
    if workers == 1:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(workers) as pool:
        running = {pool.submit(work, job) for job in islice(jobs, workers)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
            running |= {pool.submit(work, job) for job in islice(jobs, len(done))}
