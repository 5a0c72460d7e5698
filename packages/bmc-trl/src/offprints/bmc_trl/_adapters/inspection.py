"""Statistics for `inspect`: which tokens of a data set are marked, and their weights."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from rapidfuzz.distance import Levenshtein, Prefix

from .._math.weights import weight_statistics, weight_sums
from .columns import SIDES, Row
from .trainer import BMCTrainer


@dataclass(frozen=True)
class Token:
    """A scored token. Its `reward`, βλ(log π − log π_ref), is known only beside a reference."""

    id: int
    marked: bool
    logp: float
    weight: float
    reward: float | None


@dataclass(frozen=True)
class ScoredPair:
    """The pair in `row` of the trainer's data, as far as truncation keeps its answers."""

    row: int
    chosen: list[Token]
    rejected: list[Token]


def diff_statistics(rows: Sequence[Row]) -> dict[str, float]:
    """Lengths, edit distances and marks of tokenised pairs, before any truncation."""
    pairs = [(row["chosen_ids"], row["rejected_ids"]) for row in rows]
    marks = [[sum(row[f"{side}_marks"]) for side in SIDES] for row in rows]
    tokens = sum(len(chosen) + len(rejected) for chosen, rejected in pairs)
    return {
        "pairs": len(rows),
        "answer_tokens": tokens / (2 * len(rows)),
        "distance": statistics.fmean(Levenshtein.distance(*pair) for pair in pairs),
        "shared_opening": statistics.fmean(Prefix.similarity(*pair) for pair in pairs),
        "marked_share": sum(map(sum, marks)) / tokens,
        "no_chosen_mark": sum(chosen == 0 for chosen, _ in marks),
        "no_rejected_mark": sum(rejected == 0 for _, rejected in marks),
        "identical": sum(chosen == rejected for chosen, rejected in pairs),
    }


@torch.no_grad()
def score_sample(
    trainer: BMCTrainer, rows: Sequence[Row], count: int, on_progress: Callable[[int, int], object]
) -> list[ScoredPair]:
    """Score up to `count` of a trainer's rows, the same ones each time, as its first step would."""
    indices = sorted(random.Random(0).sample(range(len(rows)), min(count, len(rows))))
    trainer.model.eval()
    pairs = []
    for done, index in enumerate(indices, 1):
        batch = trainer.data_collator([dict(rows[index])])
        batch = {name: value.to(trainer.args.device) for name, value in batch.items()}
        policy = trainer.score_policy(trainer.model, batch)
        weights, terms = trainer.weighted_terms(policy, batch)
        grids = (batch["input_ids"], batch["marks"], policy.logps, weights, trainer.beta * terms)
        sides = []
        for side, mask in enumerate(policy.mask):
            columns = [grid[side, mask].tolist() for grid in grids]
            if not trainer.args.needs_reference:
                columns[-1] = [None] * len(columns[-1])
            sides.append([Token(*values) for values in zip(*columns, strict=True)])
        pairs.append(ScoredPair(index, *sides))
        on_progress(done, len(indices))
    return pairs


def confidence_statistics(pairs: Sequence[ScoredPair], *, delta: float) -> dict[str, float | None]:
    """The weights' statistics, and the mean −log π of a marked span's first and later tokens."""
    answers = [answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
    tokens = [token for answer in answers for token in answer]
    weights = torch.tensor([token.weight for token in tokens])
    marked = torch.tensor([token.marked for token in tokens])
    shares = weight_statistics(weight_sums(weights, marked, torch.ones_like(marked), delta=delta))

    first, later = [], []
    for answer in answers:
        for before, token in pairwise([None, *answer]):
            if token and token.marked:
                (later if before and before.marked else first).append(-token.logp)
    return {
        "scored_pairs": len(pairs),
        "mean_weight": shares["mean_weight"],
        "capped_share": shares["capped_share"] if delta > 1 else None,  # Else all are, as 1/π ≥ 1.
        "first_surprise": statistics.fmean(first) if first else None,
        "later_surprise": statistics.fmean(later) if later else None,
    }
