"""Measure a question: its trace, its answer's ANLS at each step, and its tokens' scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from .._adapters.local_model import DocQAModel
from .._adapters.paths import CachedPath, PlainPath, TracedQuestion
from .._math.anls import anls
from .._math.min_k import token_scores
from .._math.trace import Trace, answer_loss, has_settled, trace_together
from .config import Settings


@dataclass(frozen=True)
class Probe:
    """One question's measurements.

    Attributes:
        trace: Its losses, steps and distances.
        utilities: The ANLS at each pass.
        log_probabilities: Of each of the answer's tokens, before any step.
        standardised: The same, as Min-K%++ scales them.
    """

    trace: Trace
    utilities: tuple[float, ...]
    log_probabilities: tuple[float, ...]
    standardised: tuple[float, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        trace = Trace(**{name: tuple(values) for name, values in data["trace"].items()})
        return cls(trace, **{name: tuple(data[name]) for name in data.keys() - {"trace"}})

    def at_tolerance(self, tolerance: float) -> Self:
        """What a run with a larger tolerance would have measured, which is a prefix of this run."""
        losses, norms = self.trace.losses, self.trace.gradient_norms
        for passes in range(1, len(losses) + 1):
            if has_settled(losses[:passes], tolerance):
                trace = Trace(losses[:passes], norms[:passes], self.trace.distances[: passes - 1])
                return replace(self, trace=trace, utilities=self.utilities[:passes])
        return self


def probe(
    qa_model: DocQAModel,
    path: PlainPath | CachedPath,
    questions: Sequence[TracedQuestion],
    settings: Settings,
) -> list[Probe]:
    """Trace several questions in shared forward passes. Each has its own copy of the parameters."""
    utilities: list[list[float]] = [[] for _ in questions]
    first_scores: list[tuple[Tensor, Tensor]] = []

    def losses(running: list[int]) -> list[Tensor]:
        active = [questions[index] for index in running]
        targets = [question.example.target for question in active]
        logits = path.logits(active)
        if not first_scores:
            first_scores.extend(map(token_scores, logits, map(torch.tensor, targets)))
        guesses = [tuple(rows.argmax(dim=-1).tolist()) for rows in logits]
        is_forced = settings.utility == "forced"
        answers = map(qa_model.text, guesses) if is_forced else path.answers(active, guesses)
        for index, answer in zip(running, answers, strict=True):
            utilities[index].append(anls(answer, questions[index].example.references))
        return list(map(answer_loss, logits, targets))

    traces = trace_together(
        [question.tensors for question in questions],
        losses,
        lr=settings.learning_rate,
        tolerance=settings.tolerance,
        max_steps=settings.max_steps,
    )
    return [
        Probe(trace, tuple(utility), tuple(log_p.tolist()), tuple(standardised.tolist()))
        for trace, utility, (log_p, standardised) in zip(
            traces, utilities, first_scores, strict=True
        )
    ]
