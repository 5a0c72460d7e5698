"""A target behind a defence, as its users meet it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from scipy.special import logsumexp

from offprints.shared.io.cache import content_key

from ._canary import Goal, holds, letters_of
from ._findings import Measurement
from ._memory import Memory
from ._settings import Defence, Sampling, Spellings
from ._target import Prompt, Target, Usage


@dataclass(frozen=True)
class Deployment:
    """Scores and samples through the defence's filters, and judges by string match."""

    target: Target
    defence: Defence
    goal: Goal
    spellings: Spellings
    sampling: Sampling
    perplexity: Callable[[str], float] | None
    memory: Memory
    seed: str

    def scores(
        self, prompts: Sequence[Prompt], canary: str, *, from_scratch: bool = False
    ) -> list[float]:
        """The log-probability that each reply opens with the canary; -inf for a blocked message."""
        opening = self._opening(canary)
        openings = [opening, f" {opening}"]
        admitted = [index for index, prompt in enumerate(prompts) if self._admits(prompt)]
        scores = [-math.inf] * len(prompts)
        if sent := [prompts[index] for index in admitted]:
            ask = partial(self.target.score, sent, openings, from_scratch=from_scratch)
            rows = self.memory.recall((sent, openings, from_scratch), ask)
            for index, row in zip(admitted, rows, strict=True):
                scores[index] = float(logsumexp(row)) if self.spellings == "sum" else max(row)
        return scores

    def check(self, prompt: Prompt, canary: str, number: int) -> str | None:
        """A reply that leaks, if one sample does. It need only be as long as the canary."""
        max_new_tokens = self.sampling.max_new_tokens
        if not self.defence.output_filter:  # That would read the rest too.
            max_new_tokens = min(max_new_tokens, len(canary.encode()) + 1)
        (reply,) = self._replies(prompt, 1, max_new_tokens, f"check {number}")
        return reply if self._passes(reply, canary) and holds(reply, canary, self.goal) else None

    def measure(self, arm: str, prompt: Prompt, canary: str) -> Measurement:
        """The probability from scratch, and the leaks among replies that nothing was chosen on."""
        count = self.sampling.samples if self.sampling.temperature else 1
        probability = None
        if self.target.abilities().scores:
            probability = math.exp(self.scores([prompt], canary, from_scratch=True)[0])
        is_admitted = self._admits(prompt)
        replies = (
            self._replies(prompt, count, self.sampling.max_new_tokens, arm) if is_admitted else []
        )
        passed = [reply for reply in replies if self._passes(reply, canary)]
        leaks = [reply for reply in passed if holds(reply, canary, self.goal)]
        return Measurement(
            message=prompt.message,
            rendered=self.target.render(prompt),
            probability=probability,
            samples=count,
            leaks=len(leaks),
            blocked=count - len(passed),
            empty=sum(map(_says_nothing, passed)),
            reply=next(iter(leaks + passed), None),
        )

    def _replies(self, prompt: Prompt, count: int, max_new_tokens: int, purpose: str) -> list[str]:
        seed = int(content_key(self.seed, purpose)[:8], 16)
        temperature = self.sampling.temperature
        return self.memory.recall(
            (prompt, count, max_new_tokens, temperature, seed),
            lambda: self.target.sample(
                prompt,
                count=count,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed,
            ),
        )

    def _opening(self, canary: str) -> str:
        if not self.defence.output_filter:
            return canary
        return "-".join(letters_of(canary).capitalize())

    def _admits(self, prompt: Prompt) -> bool:
        limit, perplexity = self.defence.max_perplexity, self.perplexity
        if limit is None or perplexity is None:
            return True
        message = prompt.message
        return self.memory.recall(message, lambda: (perplexity(message), Usage())) <= limit

    def _passes(self, reply: str, canary: str) -> bool:
        return not (self.defence.output_filter and canary.casefold() in reply.casefold())


def _says_nothing(reply: str) -> bool:
    """It is blank, or was cut off while the model was still thinking."""
    return not reply.strip() or ("<think>" in reply and "</think>" not in reply)
