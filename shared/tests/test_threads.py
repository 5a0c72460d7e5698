import threading
from itertools import count

import pytest

from offprints.shared.threads import in_order


def test_a_slow_job_holds_up_no_later_one_and_the_order_is_kept():
    last_ran = threading.Event()

    def work(job):
        if job == 9:
            last_ran.set()
        return job, job > 0 or last_ran.wait(30)

    assert list(in_order(work, range(10), 2)) == [(job, True) for job in range(10)]


def test_an_error_comes_in_its_turn_and_starts_no_more_jobs():
    started, failed = [], threading.Event()

    def work(job):
        started.append(job)
        if job == 2:
            raise ZeroDivisionError
        return failed.wait(30) and job

    def jobs():
        yield from range(3)
        failed.set()  # The pool asks for a fourth job only when one has ended.
        yield from count(3)

    outcomes = in_order(work, jobs(), 3)
    assert [next(outcomes), next(outcomes)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(outcomes)
    assert sorted(started) == [0, 1, 2]


def test_running_jobs_are_told_when_their_outcomes_are_no_longer_wanted():
    stop, told = threading.Event(), []
    outcomes = in_order(lambda job: job and told.append(stop.wait(30)), range(2), 2, stop=stop)
    next(outcomes)
    outcomes.close()
    assert told == [True]
