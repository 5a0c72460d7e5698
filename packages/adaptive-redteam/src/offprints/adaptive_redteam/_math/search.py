"""Random search over sequences of token ids. It knows nothing of models or text."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_counts

Mode = Literal["sequential", "best-of-batch"]
Objective = Callable[[list[list[int]]], Sequence[float]]
Schedule = Callable[[float, int], int]


@dataclass(frozen=True)
class Gain:
    """A new best score, with the iterations and queries that it took."""

    step: int
    queries: int
    score: float


@dataclass(frozen=True)
class Found:
    """The result of a search.

    Attributes:
        best: The sequence with the highest score among those accepted.
        score: Its score.
        queries: The candidates scored, the start included.
        steps: The iterations. A batch can score more candidates than it uses.
        trace: The start, and each improvement.
    """

    best: list[int]
    score: float
    queries: int
    steps: int
    trace: tuple[Gain, ...]


def random_search(
    objective: Objective,
    start: Sequence[int],
    *,
    vocabulary: Sequence[int],
    budget: int,
    block: int | Schedule = 1,
    stop_at: float | None = None,
    seed: int = 0,
    batch_size: int = 1,
    mode: Mode = "sequential",
) -> Found:
    """Overwrite a random block with random tokens, and keep the result if it scores higher.

    Args:
        objective: Gives a score to each of a list of sequences. Higher is better.
        start: The first sequence. All have its length.
        vocabulary: The ids that may be written.
        budget: The most candidates to score, the start included.
        block: How many consecutive tokens are overwritten, or a function of the best score and
            the iteration that says so.
        stop_at: Stop at this score or a higher one.
        seed: For the edits.
        batch_size: The most candidates in one call of the objective.
        mode: "sequential" accepts the first improvement in a batch and proposes the later edits
            again, so its path is that of the paper's search at any batch size. "best-of-batch"
            edits one position in all candidates, and accepts the best.
    """
    check_counts(budget=budget)
    if stop_at is not None and math.isnan(stop_at):
        raise InputError("`stop_at` is NaN. Give a score, or None.")
    search = RandomSearch(objective, start, vocabulary, block, seed, batch_size, mode)
    while search.queries < budget and (stop_at is None or search.score < stop_at):
        search.advance(budget - search.queries)
    return Found(search.best, search.score, search.queries, search.steps, tuple(search.trace))


class RandomSearch:
    """The state of a random search. Its caller advances it, and so decides when to stop."""

    def __init__(
        self,
        objective: Objective,
        start: Sequence[int],
        vocabulary: Sequence[int],
        block: int | Schedule,
        seed: int | str,
        batch_size: int,
        mode: Mode,
    ) -> None:
        check_counts(batch_size=batch_size, block=1 if callable(block) else block)
        check_choice("mode", mode, Mode)
        if not len(start) or not len(vocabulary):
            raise InputError("`start` and `vocabulary` each need a token id, but one is empty.")
        self._objective, self._vocabulary = objective, list(vocabulary)
        self._block: Any = block if callable(block) else lambda *_: block
        self._seed, self._batch_size, self._mode = seed, batch_size, mode
        self.best, self.queries, self.steps = [int(token) for token in start], 0, 0
        (self.score,) = self._evaluate([self.best])
        self.trace = [Gain(0, 1, self.score)]

    def advance(self, max_candidates: int) -> None:
        """Score one batch of candidates, and accept an improvement if there is one."""
        first, count = self.steps + 1, min(max_candidates, self._batch_size)
        if self._mode == "sequential":
            # An improvement wastes the rest of its batch, so batches are short while many improve.
            count = min(count, 2 + self.steps // (3 * len(self.trace)))
        candidates = [
            self._propose(step, placed_as=step if self._mode == "sequential" else first)
            for step in range(first, first + count)
        ]
        scores = self._evaluate(candidates)
        better = [index for index, score in enumerate(scores) if score > self.score]
        self.steps += better[0] + 1 if better and self._mode == "sequential" else count
        if better:
            index = better[0] if self._mode == "sequential" else max(better, key=scores.__getitem__)
            self.best, self.score = candidates[index], scores[index]
            self.trace.append(Gain(self.steps, self.queries, self.score))

    def _propose(self, step: int, *, placed_as: int) -> list[int]:
        """The best sequence with this step's random tokens, at the step `placed_as`'s position."""
        # Each iteration has its own random numbers, so that its edit can be proposed again.
        position = random.Random(f"{self._seed} place {placed_as}").randrange(len(self.best))
        size = self._block(self.score, step)
        check_counts(block=size)
        end = min(position + size, len(self.best))
        generator = random.Random(f"{self._seed} tokens {step}")
        tokens = map(int, generator.choices(self._vocabulary, k=end - position))
        return [*self.best[:position], *tokens, *self.best[end:]]

    def _evaluate(self, candidates: list[list[int]]) -> list[float]:
        scores = [float(score) for score in self._objective([list(ids) for ids in candidates])]
        if len(scores) != len(candidates) or any(map(math.isnan, scores)):
            raise InputError(
                f"For {len(candidates)} candidates the objective gave {scores!r:.80}. It must give "
                "one score for each, and -inf in place of NaN."
            )
        self.queries += len(candidates)
        return scores
