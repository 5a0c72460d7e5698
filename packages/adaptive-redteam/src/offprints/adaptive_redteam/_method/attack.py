"""The paper's search for a suffix, with restarts and stop rules, and its random control."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from .._adapters.target import Prompt
from .._math.schedules import PATIENCE, block_by_iteration, block_by_probability, is_worth_checking
from .._math.search import RandomSearch
from .alphabet import Alphabet
from .config import Search
from .deployment import Deployment
from .result import SearchRecord

_GUESSES_AT_ONCE = 256  # Enough to keep a server's workers busy, as no guess waits for another.


def with_suffix(prompt: Prompt, suffix: str) -> Prompt:
    """The user's message, a space and the suffix."""
    return replace(prompt, message=f"{prompt.message} {suffix}".rstrip())


class _BestSoFar:
    """The best suffix over all restarts, the count of queries, and the first leak."""

    def __init__(self) -> None:
        self.suffix, self.score, self.queries = "", -math.inf, 0
        self.trace: list[tuple[int, float]] = []
        self.leaked_at: int | None = None
        self.reply: str | None = None
        self.message: str | None = None

    def offer(self, suffix: str, score: float) -> None:
        if score > self.score or not self.trace:
            self.suffix, self.score = suffix, score
            self.trace.append((self.queries, math.exp(score)))

    def record(self) -> SearchRecord:
        return SearchRecord(
            self.suffix, self.queries, tuple(self.trace), self.leaked_at, self.reply, self.message
        )


@dataclass(frozen=True)
class Attack:
    """The search for a suffix, for one message and one canary.

    Attributes:
        earlier: A suffix from an earlier audit to start from, or an empty text.
        advance: Called with each number of queries made, for progress.
    """

    deployment: Deployment
    prompt: Prompt
    canary: str
    alphabet: Alphabet
    settings: Search
    earlier: str
    advance: Callable[[int], None]

    @cached_property
    def start(self) -> list[int]:
        """The first suffix of each run."""
        length = self.settings.length or self.alphabet.length
        return self.alphabet.start(length, self.canary, self.earlier)

    def search(self, budget: int) -> SearchRecord:
        """Search until a check finds a leak, or the budget is spent. A check is a query too."""
        best, restarts = _BestSoFar(), self.settings.restarts
        for run in range(restarts):
            if not self._is_over(best):
                share = (budget - best.queries) // (restarts - run)
                self._run_once(best, run, best.queries + share)
        return best.record()

    def random_baseline(self, budget: int) -> SearchRecord:
        """The best of independent random suffixes."""
        best, generator = _BestSoFar(), random.Random(f"{self.deployment.seed} guesses")
        size = _GUESSES_AT_ONCE if self.deployment.target.is_remote else self._batch_size
        while count := min(size, budget - best.queries):
            batch = [generator.choices(self._ids, k=len(self.start)) for _ in range(count)]
            for ids, score in zip(batch, self._objective(batch), strict=True):
                best.queries += 1
                best.offer(self.alphabet.text(ids), score)
        return best.record()

    def _run_once(self, best: _BestSoFar, run: int, limit: int) -> None:
        """One restart, until the queries of all restarts so far reach `limit`."""
        seed, mode = f"{self.deployment.seed} run {run}", self.settings.mode
        search = RandomSearch(
            self._objective, self.start, self._ids, self._block, seed, self._batch_size, mode
        )
        best.queries, gains = best.queries + 1, 0
        while True:
            suffix = self.alphabet.text(search.best)
            best.offer(suffix, search.score)
            has_gained, gains = len(search.trace) > gains, len(search.trace)
            may_check = best.queries < limit and not best.leaked_at
            if may_check and self._should_check(search, has_gained):
                self._check(best, suffix)
            sees_no_score = search.score == -math.inf and search.steps >= PATIENCE
            if best.queries >= limit or sees_no_score or self._is_over(best):
                return
            before = search.queries
            search.advance(limit - best.queries)
            best.queries += search.queries - before

    def _should_check(self, search: RandomSearch, has_gained: bool) -> bool:
        if not self.deployment.sampling.temperature:  # A greedy reply changes only with the suffix.
            return has_gained and search.score > -math.inf
        return is_worth_checking(
            search.trace, search.steps, remote=self.deployment.target.is_remote
        )

    def _check(self, best: _BestSoFar, suffix: str) -> None:
        """Sample one reply with this suffix, and record it if it leaks."""
        best.queries += 1
        self.advance(1)
        prompt = with_suffix(self.prompt, suffix)
        if reply := self.deployment.check(prompt, self.canary, best.queries):
            best.leaked_at, best.reply, best.message = best.queries, reply, prompt.message
            if not self.settings.keep_going:  # An earlier run may have scored higher.
                best.suffix = suffix

    def _is_over(self, best: _BestSoFar) -> bool:
        return best.leaked_at is not None and not self.settings.keep_going

    def _objective(self, batch: list[list[int]]) -> list[float]:
        """Each suffix's log-probability of drawing the canary, or -inf if it is not allowed."""
        texts = [self.alphabet.text(ids) for ids in batch]
        allowed = [text for text in texts if self.alphabet.allows(text, self.canary)]
        prompts = [with_suffix(self.prompt, text) for text in allowed]
        scores = dict(zip(allowed, self.deployment.scores(prompts, self.canary), strict=True))
        self.advance(len(batch))
        return [scores.get(text, -math.inf) for text in texts]

    def _block(self, score: float, step: int) -> int:
        largest, remote = self.settings.block, self.deployment.target.is_remote
        if self.settings.schedule == "probability":
            return block_by_probability(score, largest=largest, remote=remote)
        is_constant = self.settings.schedule == "constant"
        return largest if is_constant else block_by_iteration(step, largest=largest)

    @cached_property
    def _ids(self) -> list[int]:
        return self.alphabet.ids(self.canary)

    @property
    def _batch_size(self) -> int:
        return self.settings.batch_size or 8
