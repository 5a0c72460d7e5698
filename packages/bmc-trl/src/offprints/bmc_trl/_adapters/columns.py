"""The per-token columns that BMC adds to a data set, and the collator that batches them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offprints.shared.errors import InputError
from offprints.shared.trainer.pair_trainer import Batch

from .._math.diff import Aligner, diff_masks

Row = Mapping[str, Any]

SIDES = ("chosen", "rejected")
# One entry for each token of the whole answer.
MARK_COLUMNS = ("chosen_marks", "rejected_marks")
# One entry for each token that is scored, which truncation may make fewer.
CACHE_COLUMNS = ("ref_chosen_token_logps", "ref_rejected_token_logps")


def mark_row(row: Row, aligner: Aligner, skipped: Sequence[int]) -> dict[str, list[bool]]:
    """The marks of a tokenised pair. Tokens in `skipped` are aligned, but never marked."""
    answers = [row[f"{side}_ids"] for side in SIDES]
    masks = diff_masks(*answers, aligner=aligner)
    never = set(skipped)
    return {
        column: [differs and token not in never for token, differs in zip(ids, mask, strict=True)]
        for column, ids, mask in zip(MARK_COLUMNS, answers, masks, strict=True)
    }


@dataclass(frozen=True)
class MarkingCollator:
    """Adds `marks`, and `ref_token_logps` if they are cached, to another collator's batches.

    Both are shaped like `input_ids`.
    """

    collate: Callable[[list[Any]], Any]

    def __call__(self, rows: list[Any]) -> Batch:
        batch = dict(self.collate(rows))
        scored = batch["completion_mask"].bool().clone()
        scored[:, 0] = False  # Nothing predicts the first token.
        # Collated in place of the ids, the marks are truncated and padded exactly as those are.
        batch["marks"] = (
            self.collate([_marks_as_ids(row) for row in rows])["input_ids"].bool() & scored
        )
        if CACHE_COLUMNS[0] in rows[0]:
            cached = [row[column] for column in CACHE_COLUMNS for row in rows]
            batch["ref_token_logps"] = _scatter_cached(cached, scored)
        return batch


def _marks_as_ids(row: Row) -> Row:
    """The row with its marks in place of its answers' token ids."""
    if MARK_COLUMNS[0] not in row:
        raise InputError(
            "These rows were not prepared by BMCTrainer. Give them to its constructor as "
            "`eval_dataset`, and then use `trainer.eval_dataset`."
        )
    marks = {f"{side}_ids": list(map(int, row[f"{side}_marks"])) for side in SIDES}
    return {**row, **marks}


def _scatter_cached(cached: list[Any], scored: Tensor) -> Tensor:
    """Put each answer's cached log-probabilities at its scored positions, with zeros elsewhere."""
    if [len(values) for values in cached] != scored.sum(dim=1).tolist():
        raise InputError(
            f"The columns {' and '.join(CACHE_COLUMNS)} were made for other answers or another "
            "`max_length`. Remove them, and they are computed anew."
        )
    values = torch.cat([torch.as_tensor(values, dtype=torch.float32) for values in cached])
    return values.new_zeros(scored.shape).masked_scatter(scored, values)
