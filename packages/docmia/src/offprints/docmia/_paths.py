"""Two ways to the same logits and answers: the whole model, or its tail on cached residuals."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offprints.shared.io.cache import content_key
from offprints.shared.lm import weights_digest

from ._borrow import slots_of, swapped
from ._reader import Example, Reader, Tokens
from ._stored import RESIDUALS, read_kept, tensors_key
from ._tail import Tail
from ._trunk import Trunk
from ._utility import is_out_of_reach
from ._variants import Learner


class PlainPath:
    """The whole model at every pass, one question at a time."""

    together = 1

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def logits(self, learners: Sequence[Learner]) -> list[Tensor]:
        """Each learner's teacher-forced logits."""
        (learner,) = learners
        with learner.applied():
            return [self._reader.logits(learner.example)]

    def answers(self, learners: Sequence[Learner], guesses: Sequence[Tokens]) -> list[str]:
        """Each learner's greedy answer."""
        (learner,) = learners
        with learner.applied():
            return [self._reader.text(self._reader.generate(learner.example))]


class CachedPath:
    """The tail alone, with several of a document's questions in each pass of the head."""

    together = 8

    def __init__(self, reader: Reader, tail: Tail, trunk: Trunk) -> None:
        self._reader, self._tail, self.trunk = reader, tail, trunk

    def logits(self, learners: Sequence[Learner]) -> list[Tensor]:
        """Each learner's teacher-forced logits."""
        requests = [(each.example, each.example.target[:-1]) for each in learners]
        return self._through_tail(learners, self.trunk.residuals(requests))

    @torch.no_grad()
    def answers(
        self, learners: Sequence[Learner], guesses: Sequence[Tokens], *, whole: bool = False
    ) -> list[str]:
        """Each learner's greedy answer, or unless `whole`, enough of it to know its ANLS.

        Greedy decoding writes the teacher-forced `guesses`, up to and with the first wrong one.
        So an answer that is right costs nothing, and one that is wrong goes on from there.
        """
        reader = self._reader
        answers = [
            guess[: next((i + 1 for i, x in enumerate(guess) if x != each.example.target[i]), None)]
            for each, guess in zip(learners, guesses, strict=True)
        ]

        def is_open(answer: Tokens, example: Example) -> bool:
            if len(answer) >= reader.max_new_tokens or any(x in reader.ends for x in answer):
                return False
            return whole or not is_out_of_reach(reader.text(answer), example.references)

        while going := [i for i, each in enumerate(learners) if is_open(answers[i], each.example)]:
            rows = self.trunk.residuals([(learners[i].example, answers[i]) for i in going])
            logits = self._through_tail([learners[i] for i in going], [each[-1:] for each in rows])
            for index, row in zip(going, logits, strict=True):
                answers[index] += (int(row.argmax()),)
        return [reader.text(answer) for answer in answers]

    def _through_tail(self, learners: Sequence[Learner], rows: Sequence[Tensor]) -> list[Tensor]:
        hidden = []
        for learner, residual in zip(learners, rows, strict=True):
            with learner.applied():
                hidden.append(self._tail.hidden(residual))
        return list(self._tail.head(torch.cat(hidden)).split([len(each) for each in hidden]))


class Shelf:
    """Documents' residuals in a folder. Models that differ only in their tails share them."""

    def __init__(self, reader: Reader, tail: Tail, folder: Path | None) -> None:
        self._reader, self._tail, self._folder = reader, tail, folder
        own = tail.parameters()
        with swapped(slots_of(reader.model, own), [torch.empty(0)] * len(own)):
            self._key = model_key(reader.model) if folder else None

    @contextmanager
    def open(self, examples: Sequence[Example]) -> Generator[CachedPath]:
        """The cached path for one document. What it adds is saved at the end."""
        name = content_key(self._key, examples[0].picture_key)
        path = self._folder and self._folder / "residuals" / f"{name}.safetensors"
        known = read_kept(RESIDUALS, path, self._reader.model.device)
        count = len(known)
        yield CachedPath(self._reader, self._tail, Trunk(self._reader, self._tail, known))
        if path and len(known) > count:
            RESIDUALS.write(path, known)


def model_key(model: Any) -> str:
    """A hash of a model's weights, buffers and configuration, but not of where it came from."""

    def essence(config: dict[Any, Any]) -> dict[Any, Any]:
        return {
            name: essence(value) if isinstance(value, dict) else repr(value)
            for name, value in config.items()
            if name not in ("_name_or_path", "transformers_version", "architectures", "dtype")
        }

    buffers = tensors_key(dict(model.named_buffers()))
    return content_key(weights_digest(model), buffers, essence(model.config.to_dict()))
