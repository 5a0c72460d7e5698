"""Two ways to the same logits and answers: the whole model, or only its final layers."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offprints.shared.io.cache import content_key
from offprints.shared.lm import model_key

from .._math.anls import is_too_long_to_match
from .cache import RESIDUALS, read_if_exists
from .final_layers import FinalLayers
from .hooks import parameter_slots, swap_parameters
from .local_model import DocQAModel, Example, Tokens
from .residuals import ResidualCache


@dataclass(frozen=True)
class TracedQuestion:
    """A question, with its own copy of the tensors that Adam optimises.

    Attributes:
        example: The model's inputs and the target answer.
        tensors: A layer's weights, a LoRA adapter's matrices, or the image's pixels.
        applied: Gives a context in which the model computes with `tensors`.
    """

    example: Example
    tensors: list[Tensor]
    applied: Callable[[], AbstractContextManager[Any]] = nullcontext


class PlainPath:
    """Runs the whole model at every pass, on one question at a time."""

    group_size = 1

    def __init__(self, qa_model: DocQAModel) -> None:
        self._qa_model = qa_model

    def logits(self, questions: Sequence[TracedQuestion]) -> list[Tensor]:
        """Each question's teacher-forced logits."""
        (question,) = questions
        with question.applied():
            return [self._qa_model.logits(question.example)]

    def answers(self, questions: Sequence[TracedQuestion], guesses: Sequence[Tokens]) -> list[str]:
        """Each question's greedy answer."""
        (question,) = questions
        with question.applied():
            return [self._qa_model.text(self._qa_model.generate(question.example))]


class CachedPath:
    """Runs only the final layers, on cached residuals. Questions share the LM head's passes."""

    group_size = 8

    def __init__(
        self, qa_model: DocQAModel, final_layers: FinalLayers, residual_cache: ResidualCache
    ) -> None:
        self._qa_model, self._final_layers = qa_model, final_layers
        self.residual_cache = residual_cache

    def logits(self, questions: Sequence[TracedQuestion]) -> list[Tensor]:
        """Each question's teacher-forced logits."""
        requests = [(question.example, question.example.target[:-1]) for question in questions]
        return self._final_logits(questions, self.residual_cache.residuals(requests))

    @torch.no_grad()
    def answers(
        self, questions: Sequence[TracedQuestion], guesses: Sequence[Tokens], *, whole: bool = False
    ) -> list[str]:
        """Each question's greedy answer. Unless `whole`, decoding stops once its ANLS must be 0.

        `guesses` are the teacher-forced argmax tokens. Greedy decoding agrees with them up to and
        including the first wrong one, so a right answer needs no decoding, and a wrong one is
        decoded from there.
        """
        qa_model = self._qa_model
        answers = [
            _through_first_mistake(guess, question.example.target)
            for question, guess in zip(questions, guesses, strict=True)
        ]

        def is_unfinished(answer: Tokens, example: Example) -> bool:
            if len(answer) >= qa_model.max_new_tokens or any(x in qa_model.eos_ids for x in answer):
                return False
            return whole or not is_too_long_to_match(qa_model.text(answer), example.references)

        while unfinished := [
            i for i, question in enumerate(questions) if is_unfinished(answers[i], question.example)
        ]:
            requests = [(questions[i].example, answers[i]) for i in unfinished]
            last_rows = [rows[-1:] for rows in self.residual_cache.residuals(requests)]
            logits = self._final_logits([questions[i] for i in unfinished], last_rows)
            for index, row in zip(unfinished, logits, strict=True):
                answers[index] += (int(row.argmax()),)
        return [qa_model.text(answer) for answer in answers]

    def _final_logits(
        self, questions: Sequence[TracedQuestion], rows: Sequence[Tensor]
    ) -> list[Tensor]:
        hidden = []
        for question, residual in zip(questions, rows, strict=True):
            with question.applied():
                hidden.append(self._final_layers.hidden(residual))
        logits = self._final_layers.head(torch.cat(hidden))
        return list(logits.split([len(states) for states in hidden]))


def _through_first_mistake(guess: Tokens, target: Tokens) -> Tokens:
    end = next((i + 1 for i, token in enumerate(guess) if token != target[i]), None)
    return guess[:end]


def trunk_key(model: Any, final_layers: FinalLayers) -> str:
    """A hash of the model without its final layers' weights."""
    excluded = final_layers.parameters()
    with swap_parameters(parameter_slots(model, excluded), [torch.empty(0)] * len(excluded)):
        return model_key(model)


class ResidualStore:
    """Keeps documents' residuals in a folder, if one is given.

    The key leaves the final layers' weights out, so models that differ only there share the files.
    """

    def __init__(
        self, qa_model: DocQAModel, final_layers: FinalLayers, folder: Path | None
    ) -> None:
        self._qa_model, self._final_layers, self._folder = qa_model, final_layers, folder
        self._key = trunk_key(qa_model.model, final_layers) if folder else None

    @contextmanager
    def open(self, examples: Sequence[Example]) -> Generator[CachedPath]:
        """The cached path for one document. New residuals are saved when the block ends."""
        name = content_key(self._key, examples[0].picture_key)
        path = self._folder and self._folder / "residuals" / f"{name}.safetensors"
        device = next(self._final_layers.mlp_norm.parameters()).device  # The last of several cards.
        tensors = read_if_exists(RESIDUALS, path, device)
        count = len(tensors)
        residual_cache = ResidualCache(self._qa_model, self._final_layers, tensors)
        yield CachedPath(self._qa_model, self._final_layers, residual_cache)
        if path and len(tensors) > count:
            RESIDUALS.write(path, tensors)
