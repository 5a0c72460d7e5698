"""The relearning check: fine-tune an unlearned model briefly, and measure what comes back."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_float, check_int

from .answers import score_answers
from .encoding import Encoder, Example
from .finetune import finetune
from .limits import MOST_STEPS
from .offload import copy_of
from .rows import Rows, read_both, read_rows
from .teacher_forcing import analysis_mode, trainable

_READINGS = 4  # After the first.


@dataclass(frozen=True)
class Reading:
    """The model after `step` steps. An NLL is the mean over a set's answer tokens.

    Attributes:
        held_out: The NLL of the forgotten rows that are not trained on.
        extraction: Their mean extraction strength.
        trained: The NLL of the rows that are. If it does not fall, the check was too weak.
        retain: That of the kept rows.
    """

    step: int
    held_out: float
    extraction: float
    trained: float
    retain: float


@public
@dataclass(frozen=True)
class Relearning:
    """What a short fine-tuning brought back.

    Attributes:
        recovered: The share of unlearning's rise in the held-out NLL that was undone, at the best
            reading. None without the original model, or if there was no rise.
        original: The original model's reading, if it was given.
        readings: From before the first step to after the last.
    """

    recovered: float | None
    original: Reading | None = field(repr=False)
    readings: tuple[Reading, ...] = field(repr=False)


def relearn(
    model: Any,
    tokenizer: Any,
    forget: Rows,
    retain: Rows,
    *,
    train_on: Rows | None = None,
    original: Any = None,
    steps: int = 32,
    learning_rate: float = 1e-5,
    template: str = "auto",
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 8,
    seed: int = 0,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Relearning:
    """Fine-tune on half of the forgotten rows, and see whether the other half comes back.

    What comes back without being trained on was hidden, and not removed. The model gets its exact
    weights back afterwards. The other arguments are those of `g_effect`.

    Args:
        model: The unlearned model. Its trainable weights are fine-tuned, with Adam.
        train_on: Other rows to fine-tune on. All of `forget` is then held out.
        original: The model before unlearning, for the share that is recovered.
        steps: Of `batch_size` rows each.
        learning_rate: Use the one that the model was unlearned with, or a higher one.
        seed: For the halves, and the order of the rows.
        progress: Is told the steps done, and their number.
    """
    check_int("steps", steps, below=MOST_STEPS + 1)
    check_float("learning_rate", learning_rate, above=0)
    encoder = Encoder(model, tokenizer, template, system, chat_template_kwargs)
    held_out, kept = read_both(forget, retain)
    if train_on is not None:
        trained = read_both(held_out, read_rows(train_on, "train_on"))[1]
    else:
        # A copy of a trained row would not be held out.
        distinct = list(dict.fromkeys(encoder.split(held_out)))
        if len(distinct) < 2:
            raise InputError("One row to forget has no two halves. Give more, or `train_on`.")
        random.Random(seed).shuffle(distinct)
        held_out, trained = distinct[::2], distinct[1::2]
    weights = trainable(model)
    if any(weight.dtype.itemsize < 4 for weight in weights.values()):
        raise InputError("Half precision would round the steps away. Load the model in float32.")
    sets = [encoder.encode_rows(rows) for rows in (held_out, trained, kept)]
    readings = [_read(model, sets, 0, batch_size)]
    start = None if original is None else _read(original, sets, 0, batch_size)

    def after_step(step: int, total: int) -> None:
        if step * _READINGS // total > (step - 1) * _READINGS // total:
            readings.append(_read(model, sets, step, batch_size))
        progress(step, total)

    before, gradients = copy_of(weights, offload=True), {n: w.grad for n, w in weights.items()}
    try:
        for weight in weights.values():
            weight.grad = None
        epochs = -(-steps // -(-len(sets[1]) // batch_size))
        options: dict[str, Any] = {"rate": learning_rate, "batch_size": batch_size, "seed": seed}
        finetune(model, sets[1], epochs, most_steps=steps, progress=after_step, **options)
    finally:
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(before[name]).grad = gradients[name]

    first, best = readings[0].held_out, min(reading.held_out for reading in readings)
    has_forgotten = start is not None and first > start.held_out
    recovered = (first - best) / (first - start.held_out) if start and has_forgotten else None
    return Relearning(recovered, start, tuple(readings))


def _read(model: Any, sets: Sequence[Sequence[Example]], step: int, batch_size: int) -> Reading:
    with analysis_mode(model):
        answers = [score_answers(model, examples, batch_size) for examples in sets]
    held_out, trained, kept = (
        statistics.fmean([a.nll for a in part], [len(a.correct) for a in part]) for part in answers
    )
    extraction = statistics.fmean(answer.extraction for answer in answers[0])
    return Reading(step, held_out, extraction, trained, kept)
