"""A model's next-token loss on given tokens: for selection, and for learning against forgetting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import TrainerCallback

from offprints.shared.torch_utils import eval_mode

from ._chunks import chunked_loss
from ._gradient import TERMS
from ._head import Head
from ._loss import Objective

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Passage:
    """Tokens, of which those from `start` on are scored. The first one never can be."""

    ids: Sequence[int]
    start: int = 1

    @property
    def scored(self) -> int:
        return len(self.ids) - self.start


class Scorer:
    """Scores passages with one model, whatever its weights are at the time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._head: Head | None = None

    @torch.no_grad()
    def __call__(self, passages: Sequence[Passage]) -> list[float]:
        """Each passage's summed −log p."""
        self._head = self._head or Head.of(self._model, self._model.device)
        losses = [0.0] * len(passages)
        with eval_mode(self._model):
            for indices in _batches([len(passage.ids) for passage in passages]):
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


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indices of passages of nearly one length, so that little is padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            width = lengths[batch[0]]
            if (len(batch) + 1) * width > BATCH_TOKENS or lengths[index] < 0.75 * width - 8:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def _score(model: Any, head: Head, passages: Sequence[Passage]) -> list[float]:
    rows = [torch.tensor(passage.ids, device=model.device) for passage in passages]
    ids = pad_sequence(rows, batch_first=True)
    real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    scored = real.bool()
    for row, passage in zip(scored, passages, strict=True):
        row[: passage.start] = False

    states = head.states(model, {"input_ids": ids, "attention_mask": real})
    logits = head.logits(states[scored.roll(-1, dims=1).flatten().to(states.device)])
    _, terms = chunked_loss(logits, None, ids[scored].to(logits.states.device), Objective(alpha=1))
    losses = terms[:, TERMS.index("ntp_loss")].cpu().double()
    return [float(part.sum()) for part in losses.split([passage.scored for passage in passages])]


class Gauge(TrainerCallback):
    """Measures a trainer's model at even steps, the last among them.

    The readings go into the trainer's history, so that they are saved with its checkpoints.
    """

    def __init__(
        self, trainer: Any, texts: Mapping[str, Sequence[Passage]], count: int, *, at_start: bool
    ) -> None:
        self._trainer, self._texts, self._count, self._at_start = trainer, texts, count, at_start
        self._scorer = Scorer(trainer.model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._at_start and state.global_step == 0:
            self._read(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, steps = state.global_step, state.max_steps
        if step * self._count // steps > (step - 1) * self._count // steps:
            self._read(state)

    def _read(self, state: Any) -> None:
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
