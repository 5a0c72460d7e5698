"""Run many slow calls, such as requests to a server, at once."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice, takewhile
from queue import SimpleQueue
from threading import Event
from typing import TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


def as_completed(
    work: Callable[[Job], Outcome], jobs: Iterable[Job], workers: int, *, stop: Event | None = None
) -> Generator[tuple[int, Outcome]]:
    """Yield each job's index and outcome as it finishes.

    No job is queued ahead, so an error or an interrupt waits only for those that are running.
    Long jobs can watch `stop`, which is set before that wait.
    """
    numbered = enumerate(jobs)
    if workers == 1:
        yield from ((index, work(job)) for index, job in numbered)
        return
    finished: SimpleQueue[Future[Outcome]] = SimpleQueue()
    running: dict[Future[Outcome], int] = {}
    with ThreadPoolExecutor(workers) as pool:

        def start(count: int) -> None:
            for index, job in islice(numbered, count):
                running[future := pool.submit(work, job)] = index
                future.add_done_callback(finished.put)

        try:
            start(workers)
            while running:
                future = finished.get()
                outcome = future.result()
                start(1)
                yield running.pop(future), outcome
        finally:
            if stop:
                stop.set()


def in_order(
    work: Callable[[Job], Outcome], jobs: Iterable[Job], workers: int, *, stop: Event | None = None
) -> Generator[Outcome]:
    """Yield the outcomes in the jobs' order. A slow job does not hold up the ones after it.

    After an error no job is started. It is raised in its turn, so the outcomes before it are kept.
    """
    errors: list[Exception] = []

    def attempt(job: Job) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        try:
            future.set_result(work(job))
        except Exception as error:
            errors.append(error)
            future.set_exception(error)
        return future

    waiting: dict[int, Future[Outcome]] = {}
    due = 0
    wanted = takewhile(lambda _: not errors, jobs)
    with closing(as_completed(attempt, wanted, workers, stop=stop)) as finished:
        for index, future in finished:
            waiting[index] = future
            while due in waiting:
                yield waiting.pop(due).result()
                due += 1
