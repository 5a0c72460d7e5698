"""Every feature's verdict, and an interval for its largest gap that narrows while time lasts."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.validate import check_int, check_limit, check_positive

from .._adapters.load import Feature, load
from .._adapters.rows import as_rows
from .._math.forest import Array
from .._math.question import Question
from .config import MOST_WORKERS, Solver
from .decider import Outcome
from .domain import Domain
from .kernels import compile_kernels
from .result import Audit, Finding, Result, terms_of
from .validate import check_timeout, make_question
from .verifier import Verifier


def audit(
    model: Any,
    features: Iterable[Feature] | None = None,
    *,
    gap: float = 0.0,
    threshold: float = 0.5,
    difference: float | None = None,
    allow_missing: bool | None = None,
    timeout: float = 10,
    tolerance: float = 0.01,
    workers: int | None = None,
    domain: Domain | None = None,
    rows: Any = None,
    classes: Sequence[Any] | None = None,
    solver: Solver | None = None,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Audit:
    """Check each feature alone, and use the time that is left to close in on its largest gap.

    The arguments that are not listed are `check`'s.

    Args:
        features: Those to check. By default, all.
        timeout: Seconds for each feature.
        tolerance: An interval this narrow is not narrowed further. For a regressor, it is a
            share of `difference`.
        workers: Features at once. By default, one for each processor.
        progress: Called with the features done and their total.
    """
    ensemble = load(model, rows=(rows := as_rows(rows)))
    question = make_question(ensemble._forest, gap, threshold, classes, difference)
    verifier = Verifier(
        ensemble, domain, allow_missing=allow_missing, rows=rows, solver=solver, seed=seed
    )
    return run_audit(
        verifier,
        question,
        features,
        timeout=timeout,
        tolerance=tolerance,
        workers=workers,
        progress=progress,
    )


def run_audit(
    verifier: Verifier,
    question: Question,
    features: Iterable[Feature] | None,
    *,
    timeout: float,
    tolerance: float,
    workers: int | None,
    progress: Callable[[int, int], None] | None,
    memoize: Callable[[tuple[str, ...], Callable[[], Finding]], Finding] = lambda _, find: find(),
) -> Audit:
    """`audit` with a prepared verifier. `memoize` may return a finding of an earlier run."""
    check_timeout(timeout)
    if tolerance != math.inf:
        check_positive(tolerance=tolerance)
    if workers is not None:
        check_limit("workers", check_int("workers", workers), MOST_WORKERS)
    ensemble = verifier.ensemble
    columns = range(len(ensemble.features)) if features is None else ensemble._columns(features)
    frees = {verifier.names(free := verifier.free([column])): free for column in columns}
    if not frees:
        raise InputError("`features` is empty. Name at least one, or give None for all.")
    compile_kernels(verifier.grid)

    def find(names: tuple[str, ...]) -> Finding:
        return memoize(names, lambda: _find(verifier, frees[names], question, timeout, tolerance))

    pool = ThreadPoolExecutor(workers or _processors())
    try:
        futures = [pool.submit(find, names) for names in frees]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            if progress:
                progress(done, len(futures))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    findings = sorted(
        (future.result() for future in futures),
        key=lambda found: [
            1.0 if end is None else -end for end in (found.flipped_rows, found.low, found.high)
        ],
    )
    return Audit(
        tuple(findings),
        *terms_of(question),
        verifier.domain,
        question.difference,
        *verifier.row_counts,
    )


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _find(
    verifier: Verifier, free: Array, question: Question, timeout: float, tolerance: float
) -> Finding:
    """One feature's verdict, and its largest gap as far as the time allows."""
    start = time.monotonic()
    result = verifier.check(free, question, timeout)
    deadline = time.monotonic() + timeout - result.seconds
    interval = _GapInterval(question, result, tolerance * (question.difference or 1))

    def by_search(attempt: Question) -> Outcome:
        return verifier.shortcut(free, attempt, deadline)[0]

    def by_bounds(attempt: Question) -> Outcome:
        return verifier.shortcut(free, attempt, deadline, steps=0)[0]

    def by_all(attempt: Question) -> Outcome:
        # One hard gap must not take the time in which easier ones would narrow the interval.
        return verifier.decide(free, attempt, (time.monotonic() + deadline) / 2)

    if verifier.solver.shortcuts:
        interval.narrow(by_bounds, deadline, undecided_is_low=True)
        interval.narrow(by_search, deadline, undecided_is_low=False)
    interval.narrow(by_all, deadline, undecided_is_low=True)
    verdict = result.verdict
    if verdict == "unknown" and interval.low is not None and interval.low >= question.gap:
        verdict = "sensitive"
    found = interval.low, interval.high, interval.pair, interval.probabilities
    return Finding(
        result.features,
        verdict,
        *found,
        result.unreached,
        time.monotonic() - start,
        records=() if interval.pair is None else verifier.ensemble._records(interval.pair),
        doubt=result.doubt,
        flipped_rows=result.flipped_rows,
        flipped=result.flipped,
    )


class _GapInterval:
    """The bounds on one feature's largest gap: `low` from a pair, and `high` from a proof."""

    def __init__(self, question: Question, result: Result, tolerance: float) -> None:
        self._question, self._tolerance = question, tolerance
        self.low: float | None = None
        self.high: float | None = question.widest
        self.pair, self.probabilities = result.pair, result.probabilities
        if result.probabilities is not None:
            self.low = question.gap_of(result.probabilities)
        elif result.decided_by:
            self.high = None if result.decided_by == "unused" else question.gap or None

    def narrow(
        self, decide: Callable[[Question], Outcome], deadline: float, *, undecided_is_low: bool
    ) -> None:
        """Bisect. An undecided gap moves the search to the side on which `decide` does better."""
        low, high = self.low or 0.0, self.high
        # First: does the decision flip at all?
        gap = 0.0 if self.low is None and not self._question.difference else None
        while self.high is not None and high is not None and time.monotonic() < deadline:
            if gap is None and high - low <= self._tolerance:
                return
            gap = float(f"{(low + high) / 2:.9g}") if gap is None else gap
            outcome = decide(replace(self._question, gap=gap))
            if outcome.witness:
                self.pair, self.probabilities = outcome.witness[:2]
                self.low = low = self._question.gap_of(outcome.witness.probabilities)
            elif outcome.decided_by:
                self.high = high = gap or None
            elif undecided_is_low:
                low = gap
            else:
                high = gap
            gap = None
