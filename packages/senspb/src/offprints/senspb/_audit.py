"""Every feature's verdict, and an interval for its largest gap that narrows while time lasts."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, require_extra

from ._check import check_timeout
from ._domain import Domain
from ._ensemble import Feature, load
from ._forest import Array
from ._goal import Question
from ._result import Result, Verdict, domain_line, terms_of
from ._solver import Solver
from ._verifier import Outcome, Verifier


@dataclass(frozen=True, eq=False)
class Finding:
    """One feature, or one-hot group.

    Attributes:
        features: Its columns.
        verdict: At the audit's gap.
        low: The gap of the best pair found. None if none changes the decision.
        high: No pair has a larger gap. None if it is proved that none changes the decision.
        pair: The best one, as in a `Result`.
        probabilities: What the model gave it.
        unreached: As in a `Result`.
        seconds: The time taken.
    """

    features: tuple[str, ...]
    verdict: Verdict
    low: float | None
    high: float | None
    pair: Array | None
    probabilities: Array | None
    unreached: tuple[str, ...]
    seconds: float

    @property
    def name(self) -> str:
        """The feature, or a group's first column and how many more it has."""
        more = len(self.features) - 1
        return self.features[0] + (f" and {more} more" if more else "")

    @property
    def interval(self) -> str:
        """The largest gap in words, rounded outwards."""
        if self.high is None:
            return "never flips"
        high = -(-round(self.high * 1000, 6) // 1) / 1000
        if self.low is None:
            return f"at most {high:.3f}"
        return f"{round(self.low * 1000, 6) // 1 / 1000:.3f} to {high:.3f}"


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """All features, those with the largest gap first. `audit[name]` gives one's `Finding`.

    Attributes:
        findings: One for each feature, or one-hot group.
        gap: That of the verdicts.
        threshold: As asked, or None with more than two classes.
        classes: As in a `Result`.
        domain: In words.
    """

    findings: tuple[Finding, ...]
    gap: float
    threshold: float | None
    classes: tuple[Any, ...] | None
    domain: str

    def __getitem__(self, name: str) -> Finding:
        return {feature: own for own in self.findings for feature in own.features}[name]

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __contains__(self, name: object) -> bool:
        return any(name in own.features for own in self.findings)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a chart of the intervals. It needs the extra `plot`."""
        require_extra("matplotlib", package="senspb", extra="plot")
        from ._plot import plot_audit

        plot_audit(Path(path), self)

    @property
    def terms(self) -> str:
        """The question, the domain, and any side that the model never reaches."""
        never = dict.fromkeys(words for own in self.findings for words in own.unreached)
        lines = [f"Verdicts are {terms_of(self.gap, self.threshold, self.classes)}."]
        lines += [f"No input gives {words}." for words in never]
        return "\n".join([*lines, domain_line(self.domain)])

    def __repr__(self) -> str:
        width = max(len(own.name) for own in self.findings)
        rows = [f"{own.name:<{width}}  {own.verdict:<11}  {own.interval}" for own in self.findings]
        return "\n".join([*rows, self.terms])


def audit(
    model: Any,
    features: Iterable[Feature] | None = None,
    *,
    gap: float = 0.15,
    threshold: float = 0.5,
    allow_missing: bool = False,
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
        tolerance: An interval this narrow is not narrowed further.
        workers: Features at once. By default, one for each processor.
        progress: Called with the features done and their total.
    """
    ensemble = load(model)
    question = Question.of(ensemble._forest, gap, threshold, classes)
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
    recall: Callable[[tuple[str, ...], Callable[[], Finding]], Finding] = lambda _, find: find(),
) -> Audit:
    """The same, where `recall` may give a finding from an earlier run."""
    check_timeout(timeout)
    if not tolerance > 0 or (workers is not None and workers < 1):
        raise InputError("`tolerance` and `workers` must be positive.")
    ensemble = verifier.ensemble
    columns = range(len(ensemble.features)) if features is None else ensemble._columns(features)
    frees = {verifier.names(free := verifier.free([column])): free for column in columns}
    if not frees:
        raise InputError("`features` is empty. Name at least one, or give None for all.")
    verifier.compile()

    def find(names: tuple[str, ...]) -> Finding:
        return recall(names, lambda: _find(verifier, frees[names], question, timeout, tolerance))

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
        key=lambda own: [1.0 if end is None else -end for end in (own.low, own.high)],
    )
    threshold = question.threshold if len(ensemble.classes) == 2 else None
    return Audit(tuple(findings), question.gap, threshold, question.classes, verifier.domain)


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _find(
    verifier: Verifier, free: Array, question: Question, timeout: float, tolerance: float
) -> Finding:
    start = time.monotonic()
    result, deadline = verifier.check(free, question, timeout), start + timeout
    span = _Span(question, result, tolerance)

    def by_search(own: Question) -> Outcome:
        return verifier.shortcut(free, own, deadline)[0]

    def by_bounds(own: Question) -> Outcome:
        return verifier.shortcut(free, own, deadline, steps=0)[0]

    def by_all(own: Question) -> Outcome:
        # One hard gap must not take the time in which easier ones would narrow the interval.
        return verifier.decide(free, own, (time.monotonic() + deadline) / 2)

    if verifier.solver.shortcuts:
        span.narrow(by_bounds, deadline, undecided_is_low=True)
        span.narrow(by_search, deadline, undecided_is_low=False)
    span.narrow(by_all, deadline, undecided_is_low=True)
    verdict = result.verdict
    if verdict == "unknown" and span.low is not None and span.low >= question.gap:
        verdict = "sensitive"
    found = span.low, span.high, span.pair, span.probabilities
    return Finding(result.features, verdict, *found, result.unreached, time.monotonic() - start)


class _Span:
    """What is known of one feature's largest gap."""

    def __init__(self, question: Question, result: Result, tolerance: float) -> None:
        self._question, self._tolerance = question, tolerance
        self.low: float | None = None
        self.high: float | None = question.widest
        self.pair, self.probabilities = result.pair, result.probabilities
        if result.probabilities is not None:
            self.low = question.gap_of(result.probabilities)
        elif result.verdict == "insensitive":
            self.high = None if result.decided_by == "unused" else question.gap or None

    def narrow(
        self, decide: Callable[[Question], Outcome], deadline: float, *, undecided_is_low: bool
    ) -> None:
        """Bisect. An undecided gap moves the search to the side on which `decide` does better."""
        low, high = self.low or 0.0, self.high
        gap = 0.0 if self.low is None else None  # First: does the decision flip at all?
        while self.high is not None and high is not None and time.monotonic() < deadline:
            if gap is None and high - low <= self._tolerance:
                return
            gap = round((low + high) / 2, 9) if gap is None else gap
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
