"""What is measured of a question: its trace, its answers on the way, and its tokens' scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ._min_k import token_scores
from ._paths import CachedPath, PlainPath
from ._reader import Reader
from ._settings import Settings
from ._trace import Trace, has_settled, trace_together
from ._utility import anls
from ._variants import Learner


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
        """What a run with a larger tolerance would have measured: the beginning of this one."""
        losses, norms = self.trace.losses, self.trace.gradient_norms
        for passes in range(1, len(losses) + 1):
            if has_settled(losses[:passes], tolerance):
                trace = Trace(losses[:passes], norms[:passes], self.trace.distances[: passes - 1])
                return replace(self, trace=trace, utilities=self.utilities[:passes])
        return self


def answer_loss(logits: Tensor, target: Sequence[int]) -> Tensor:
    """The mean cross-entropy of one answer's tokens."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, torch.tensor(target, device=logits.device))


def probe(
    reader: Reader, path: PlainPath | CachedPath, learners: Sequence[Learner], settings: Settings
) -> list[Probe]:
    """Trace some questions side by side. None affects another."""
    utilities: list[list[float]] = [[] for _ in learners]
    first_scores: list[tuple[Tensor, Tensor]] = []

    def losses(running: list[int]) -> list[Tensor]:
        active = [learners[index] for index in running]
        targets = [each.example.target for each in active]
        logits = path.logits(active)
        if not first_scores:
            first_scores.extend(map(token_scores, logits, map(torch.tensor, targets)))
        guesses = [tuple(each.argmax(dim=-1).tolist()) for each in logits]
        is_forced = settings.utility == "forced"
        answers = map(reader.text, guesses) if is_forced else path.answers(active, guesses)
        for index, answer in zip(running, answers, strict=True):
            utilities[index].append(anls(answer, learners[index].example.references))
        return list(map(answer_loss, logits, targets))

    traces = trace_together(
        [each.tensors for each in learners],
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
