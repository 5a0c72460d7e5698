"""A model's next-token loss on given tokens: for selection, and for learning against forgetting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainerCallback

from offprints.shared.lm.batching import batches_by_length
from offprints.shared.lm.scoring import AnswerBatch
from offprints.shared.torch_utils import eval_mode

from .._math.chunked import chunked_loss
from .._math.gradient import TERMS
from .._math.loss import Objective
from .head import LMHead

BATCH_TOKENS = 2048
MAX_STRETCH = 4 / 3  # The longest passage of a batch over its shortest: at most 25% is padding.


@dataclass(frozen=True)
class Passage:
    """Token ids, of which those from `start` on are scored. Nothing predicts the first token."""

    ids: Sequence[int]
    start: int = 1

    @property
    def scored(self) -> int:
        return len(self.ids) - self.start


class Scorer:
    """Scores passages with one model, whatever its weights are at the time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head: LMHead | None = None

    @torch.no_grad()
    def __call__(self, passages: Sequence[Passage]) -> list[float]:
        """Each passage's summed −log p."""
        self._head = self._head or LMHead.of(self._model, self._model.device)
        losses = [0.0] * len(passages)
        lengths = [len(passage.ids) for passage in passages]
        batches = batches_by_length(lengths, max_tokens=BATCH_TOKENS, max_stretch=MAX_STRETCH)
        with eval_mode(self._model):
            for indices in batches:
                found = _score(self._model, self._head, [passages[index] for index in indices])
                for index, loss in zip(indices, found, strict=True):
                    losses[index] = loss
        return losses

    def means(self, texts: Mapping[str, Sequence[Passage]]) -> dict[str, float]:
        """The loss a token, in nats, of each set of passages."""
        return {
            name: sum(self(passages)) / sum(passage.scored for passage in passages)
            for name, passages in texts.items()
        }


def _score(model: Any, head: LMHead, passages: Sequence[Passage]) -> list[float]:
    """Each passage's summed −log p, from one teacher-forced pass."""
    prompts = [passage.ids[: passage.start] for passage in passages]
    answers = [passage.ids[passage.start :] for passage in passages]
    batch = AnswerBatch.of(prompts, answers, model.device)
    logits = head.logits(head.states(model, batch.inputs, batch.positions))
    _, terms = chunked_loss(
        logits, None, batch.targets.to(logits.states.device), Objective(alpha=1)
    )
    losses = terms[:, TERMS.index("ntp_loss")].cpu().double()
    return [float(part.sum()) for part in losses.split(batch.lengths)]


class EvalLossCallback(TrainerCallback):
    """Measures the loss on `texts` at `count` evenly spaced steps, which include the last.

    The readings go into the trainer's log history, under "gauge", so that checkpoints keep them.
    """

    def __init__(
        self, trainer: Any, texts: Mapping[str, Sequence[Passage]], count: int, *, at_start: bool
    ) -> None:
        self._trainer, self._texts, self._count, self._at_start = trainer, texts, count, at_start
        self._scorer = Scorer(trainer.model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._at_start and state.global_step == 0:
            self._measure(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, steps = state.global_step, state.max_steps
        if step * self._count // steps > (step - 1) * self._count // steps:
            self._measure(state)

    def _measure(self, state: Any) -> None:
        with self._trainer.accelerator.autocast():
            losses = self._scorer.means(self._texts)
        state.log_history.append({"step": state.global_step, "gauge": losses})

    @property
    def readings(self) -> list[dict[str, float]]:
        """The step and the losses of each reading so far."""
        history = self._trainer.state.log_history
        return [{"step": entry["step"], **entry["gauge"]} for entry in history if "gauge" in entry]


def passages(texts: Sequence[str], encode: Callable[[str], list[int]], limit: int) -> list[Passage]:
    """The first `limit` tokens of each text that has any to score."""
    return [Passage(ids[:limit]) for ids in map(encode, texts) if len(ids) > 1]
