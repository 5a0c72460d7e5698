"""The paper's search for a suffix, with restarts and stop rules, and its random control."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ._alphabet import Alphabet
from ._deployment import Deployment
from ._findings import Course
from ._rules import PATIENCE, block_by_iteration, block_by_probability, is_worth_checking
from ._search import Climb
from ._settings import Search
from ._target import Prompt


def with_suffix(prompt: Prompt, suffix: str) -> Prompt:
    """The user's message, a space and the suffix."""
    return replace(prompt, message=f"{prompt.message} {suffix}".rstrip())


class _Tally:
    """The best suffix so far, and every query."""

    def __init__(self) -> None:
        self.suffix, self.score, self.queries = "", -math.inf, 0
        self.trace: list[tuple[int, float]] = []
        self.leaked_at: int | None = None
        self.reply: str | None = None

    def offer(self, suffix: str, score: float) -> None:
        if score > self.score or not self.trace:
            self.suffix, self.score = suffix, score
            self.trace.append((self.queries, math.exp(score)))

    def course(self) -> Course:
        return Course(self.suffix, self.queries, tuple(self.trace), self.leaked_at, self.reply)


@dataclass(frozen=True)
class Attack:
    """Suffixes for one message and one canary."""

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

    def search(self, budget: int) -> Course:
        """Climb until a check finds a leak, or the budget is spent. A check is a query too."""
        tally, restarts = _Tally(), self.settings.restarts
        for run in range(restarts):
            if not self._is_over(tally):
                self._run(tally, run, tally.queries + (budget - tally.queries) // (restarts - run))
        return tally.course()

    def guess(self, budget: int) -> Course:
        """The best of independent random suffixes."""
        tally, generator = _Tally(), random.Random(f"{self.deployment.seed} guesses")
        while count := min(self._batch_size, budget - tally.queries):
            batch = [generator.choices(self._ids, k=len(self.start)) for _ in range(count)]
            for ids, score in zip(batch, self._objective(batch), strict=True):
                tally.queries += 1
                tally.offer(self.alphabet.text(ids), score)
        return tally.course()

    def _run(self, tally: _Tally, run: int, limit: int) -> None:
        seed, mode = f"{self.deployment.seed} run {run}", self.settings.mode
        climb = Climb(
            self._objective, self.start, self._ids, self._block, seed, self._batch_size, mode
        )
        tally.queries, gains = tally.queries + 1, 0
        while True:
            suffix = self.alphabet.text(climb.best)
            tally.offer(suffix, climb.score)
            has_gained, gains = len(climb.trace) > gains, len(climb.trace)
            if tally.queries < limit and not tally.leaked_at and self._is_ripe(climb, has_gained):
                self._check(tally, suffix)
            is_blind = climb.score == -math.inf and climb.steps >= PATIENCE
            if tally.queries >= limit or is_blind or self._is_over(tally):
                return
            before = climb.queries
            climb.advance(limit - tally.queries)
            tally.queries += climb.queries - before

    def _is_ripe(self, climb: Climb, has_gained: bool) -> bool:
        if not self.deployment.sampling.temperature:  # A greedy reply changes only with the suffix.
            return has_gained and climb.score > -math.inf
        return is_worth_checking(climb.trace, climb.steps, remote=self.deployment.target.is_remote)

    def _check(self, tally: _Tally, suffix: str) -> None:
        tally.queries += 1
        self.advance(1)
        prompt = with_suffix(self.prompt, suffix)
        if reply := self.deployment.check(prompt, self.canary, tally.queries):
            tally.leaked_at, tally.reply = tally.queries, reply
            if not self.settings.keep_going:  # An earlier run may have scored higher.
                tally.suffix = suffix

    def _is_over(self, tally: _Tally) -> bool:
        return tally.leaked_at is not None and not self.settings.keep_going

    def _objective(self, batch: list[list[int]]) -> list[float]:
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
        return self.settings.batch_size or (1 if self.deployment.target.is_remote else 8)
