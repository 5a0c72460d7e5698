"""An audit that generates the two models' answers itself, and stops once it rejects."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import Reply
from offprints.shared.validate import check_int, check_limit

from .asking import Model, ask_in_batches
from .limits import MOST_PAIRS, MOST_PER_BATCH
from .result import Pair
from .sequential import SequentialTest

Scorer = Callable[[list[str], list[str]], Any]

_FEWEST_TO_GIVE_UP = 50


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

    A pair in which a reply is empty, cut off, refused or rejected is not scored. It counts in the
    audit's `left_out`, and too many make that `undecided`. If nine in ten are such, it gives up.

    Args:
        audit: An `Audit` or a `Monitor`. If a model raises, it keeps the batches before.
        baseline: From a list of prompts to their answers. If it has a parameter `seed`, it gets a
            new one each time.
        audited: The model to compare with it, likewise.
        prompts: A list is shuffled, and each is used once: given the same list and seed again,
            an audit goes on where it was. An iterator is taken as it comes, and for a server a
            little ahead.
        scorer: From lists of prompts and answers to scores from 0 to 1, shape `(n,)` or `(n, d)`.
            It gets both models' answers in sorted order, so it cannot tell whose they are.
        batch_size: Pairs to score at once, and prompts that a local model gets at once.
        max_pairs: The most to ask.
        stop: Whether to end at a rejection. Pairs for calibration need False.
        seed: For the order and the models.
        progress: Called with the number of prompts asked after each batch.
    """
    batch_size, seed = check_int("batch_size", batch_size), check_int("seed", seed, least=0)
    max_pairs = None if max_pairs is None else check_int("max_pairs", max_pairs)
    check_limit("batch_size", batch_size, MOST_PER_BATCH)
    check_limit("max_pairs", max_pairs or 0, MOST_PAIRS)
    pairs: list[Pair] = []
    if stop and audit.rejected:
        return pairs
    asked = before = audit.pairs + audit.left_out
    stream = islice(_in_random_order(prompts, seed, before), max_pairs)
    options = {"batch_size": batch_size, "seed": seed, "asked": before}
    with closing(ask_in_batches((baseline, audited), stream, **options)) as batches:
        for batch, replies in batches:
            pairs += _feed(audit, scorer, batch, replies)
            asked += len(batch)
            if progress:
                progress(asked - before)
            is_hopeless = asked - before >= _FEWEST_TO_GIVE_UP + 10 * len(pairs)
            if is_hopeless or (stop and audit.rejected):
                break
    return pairs


def _feed(
    audit: SequentialTest, scorer: Scorer, batch: list[str], replies: list[list[Reply]]
) -> list[Pair]:
    """Score the pairs in which both replies are answers, and count the others."""
    rows = list(zip(batch, *replies, strict=True))
    kept = [row for row in rows if not (row[1].problem or row[2].problem)]
    prompts, pairs = [row[0] for row in kept], []
    answers = [[row[side].text for row in kept] for side in (1, 2)]
    if kept:
        scores = _score_blind(scorer, prompts, answers)
        try:
            audit.update(*scores)
        except InputError as error:
            raise InputError(f"The scorer, on the batch of {batch[0]!r:.40}, {error}") from None
        listed = (np.asarray(side, dtype=float).tolist() for side in scores)
        pairs = [Pair(*row) for row in zip(prompts, *answers, *listed, strict=True)]
    audit._note_answers(answers[0] + answers[1])
    for _, baseline, audited in rows:
        if baseline.problem or audited.problem:
            audit._left_out.add(baseline, audited)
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
