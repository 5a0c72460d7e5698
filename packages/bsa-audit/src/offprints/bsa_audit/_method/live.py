"""An audit that generates the two models' answers itself, and stops once it rejects."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.validate import check_int, check_limit

from .limits import MOST_PAIRS, MOST_PER_BATCH
from .result import Pair
from .sequential import SequentialTest

Model = Callable[..., Sequence[str]]
Scorer = Callable[[list[str], list[str]], Any]


def live_audit(
    audit: SequentialTest,
    baseline: Model,
    audited: Model,
    prompts: Iterable[str],
    scorer: Scorer,
    *,
    batch_size: int = 25,
    max_pairs: int | None = None,
    stop: bool = True,
    seed: int = 0,
    progress: Callable[[int], None] | None = None,
) -> list[Pair]:
    """Feed an audit until it rejects or the prompts run out, and return the pairs that it got.

    Args:
        audit: An `Audit` or a `Monitor`. If a model raises, it keeps the batches before.
        baseline: From a list of prompts to their answers. If it has a parameter `seed`, it gets a
            new one each time.
        audited: The model to compare with it, likewise.
        prompts: A list is shuffled, and each is used once: given the same list and seed again,
            an audit goes on where it was. An iterator is taken as it comes.
        scorer: From lists of prompts and answers to scores from 0 to 1, shape `(n,)` or `(n, d)`.
            It gets both models' answers in sorted order, so it cannot tell whose they are.
        batch_size: Prompts to ask at once.
        max_pairs: The most to ask.
        stop: Whether to end at a rejection. Pairs for calibration need False.
        seed: For the order and the models.
        progress: Called with the number of pairs after each batch.
    """
    batch_size, seed = check_int("batch_size", batch_size), check_int("seed", seed, least=0)
    max_pairs = None if max_pairs is None else check_int("max_pairs", max_pairs)
    check_limit("batch_size", batch_size, MOST_PER_BATCH)
    check_limit("max_pairs", max_pairs or 0, MOST_PAIRS)
    stream, pairs = islice(_in_random_order(prompts, seed, audit.pairs), max_pairs), []
    while not (stop and audit.rejected) and (batch := list(islice(stream, batch_size))):
        seeds = np.random.SeedSequence([seed, audit.pairs]).generate_state(2).tolist()
        answers = [_ask(model, batch, seeds.pop()) for model in (baseline, audited)]
        scores = _score_blind(scorer, batch, answers)
        try:
            audit.update(*scores)
        except InputError as error:
            raise InputError(f"The scorer, on the batch of {batch[0]!r:.40}, {error}") from None
        audit._note_answers(answers[0] + answers[1])
        listed = (np.asarray(side, dtype=float).tolist() for side in scores)
        pairs += [Pair(*row) for row in zip(batch, *answers, *listed, strict=True)]
        if progress:
            progress(len(pairs))
    return pairs


def _in_random_order(prompts: Iterable[str], seed: int, used: int) -> Iterator[str]:
    if isinstance(prompts, str):
        raise InputError("prompts is one text. Give a list of them.")
    if not isinstance(prompts, Sized):
        return iter(prompts)
    listed = list(prompts)
    if used and used >= len(listed):
        raise InputError(
            f"The audit has had {used:,} pairs, so this list of {len(listed):,} is used up. If its "
            "prompts are new, shuffle them and give `iter(prompts)`."
        )
    return (listed[at] for at in np.random.default_rng(seed).permutation(len(listed))[used:])


def _ask(model: Model, prompts: list[str], seed: int) -> list[str]:
    if not_text := [prompt for prompt in prompts if not isinstance(prompt, str)]:
        raise InputError(f"A prompt is {not_text[0]!r:.40}. Give texts.")
    takes_seed = "seed" in inspect.signature(model).parameters
    given = model(list(prompts), seed=seed) if takes_seed else model(list(prompts))
    answers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if len(answers) != len(prompts) or not all(isinstance(answer, str) for answer in answers):
        raise InputError(
            f"A model answered {len(prompts)} prompts with {given!r:.60}. It must give a text for "
            "each, an empty one if it has none."
        )
    return answers


def _score_blind(scorer: Scorer, prompts: list[str], answers: list[list[str]]) -> list[list[Any]]:
    """Each model's scores. The scorer gets the answers sorted, which hides whose they are."""
    turns = [list(zip(prompts, model_answers, strict=True)) for model_answers in answers]
    distinct = sorted({*turns[0], *turns[1]})
    scores = scorer([prompt for prompt, _ in distinct], [answer for _, answer in distinct])
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, Sequence) or len(scores) != len(distinct):
        raise InputError(
            f"The scorer gave {scores!r:.60} for {len(distinct)} answers. It must score each."
        )
    by_turn = dict(zip(distinct, scores, strict=True))
    return [[by_turn[turn] for turn in model_turns] for model_turns in turns]
