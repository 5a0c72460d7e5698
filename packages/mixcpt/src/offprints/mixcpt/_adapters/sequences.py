"""From tokenised documents to the rows of a batch: every token is kept, and knows its source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from datasets import Dataset, concatenate_datasets
from torch.nn.utils.rnn import pad_sequence
from trl import pack_dataset

from offprints.shared.errors import InputError

from .._math.loss import IGNORED

GENERAL_SOURCES = ("general", "instructions", "preferences")  # Values of the column `source`.
IS_GENERAL = "is_general"  # A column and an input, with a flag for each token.
_STREAM_ROWS = 1000  # How far into a stream general rows are looked for.


def has_general_rows(dataset: Any) -> bool:
    """Whether the column `source` marks some rows as general, and some not."""
    if "source" not in next(iter(dataset), {}):
        return False
    if isinstance(dataset, Dataset):
        sources = dataset["source"]
    else:
        sources = (row["source"] for row in islice(dataset, _STREAM_ROWS))
    flags = (source in GENERAL_SOURCES for source in sources)
    first = next(flags)
    return any(flag != first for flag in flags)


def fit_to_length(dataset: Any, args: Any, *, packing: bool, by_source: bool) -> Any:
    """Split and pack rows of `input_ids` and `labels` to `args.max_length`. TRL would cut them."""
    if packing and args.max_length is None:
        raise InputError("`packing` needs a `max_length`. Set one.")
    options = {"num_proc": args.dataset_num_proc} if isinstance(dataset, Dataset) else {}
    per_token = ["input_ids", "labels"]
    if by_source:
        dataset = dataset.map(_mark_tokens, **options)
        per_token.append(IS_GENERAL)
    if args.max_length is not None and not (packing and args.packing_strategy == "wrapped"):
        given = {"length": args.max_length, "per_token": per_token}
        dataset = dataset.map(_split_rows, batched=True, fn_kwargs=given, **options)
    if packing:
        dataset = _pack(_shuffled(dataset.select_columns(per_token), args), args, options)
    return _shuffled(dataset, args)


def _mark_tokens(row: Mapping[str, Any]) -> dict[str, list[bool]]:
    if IS_GENERAL in row:  # `evaluate` prepares its data set again.
        return {}
    return {IS_GENERAL: [row.get("source") in GENERAL_SOURCES] * len(row["input_ids"])}


def _split_rows(batch: Mapping[str, list], length: int, per_token: list[str]) -> dict[str, list]:
    """Pieces that overlap by one token, as nothing predicts a piece's first."""
    spans = [
        (row, slice(start, start + length))
        for row, labels in enumerate(batch["labels"])
        for start in range(0, len(labels) - 1, max(length - 1, 1))
        if any(label != IGNORED for label in labels[start + 1 : start + length])
    ]
    return {
        name: [column[row][span] if name in per_token else column[row] for row, span in spans]
        for name, column in batch.items()
    }


def _pack(dataset: Any, args: Any, options: Mapping[str, Any]) -> Any:
    def packed(rows: Any) -> Any:
        return pack_dataset(rows, args.max_length, args.packing_strategy, dict(options))

    if not isinstance(dataset, Dataset) or IS_GENERAL not in dataset.column_names:
        return packed(dataset)
    # Each source is packed by itself, so that the teacher can skip the rows of documents.
    parts = (
        dataset.filter(lambda flags, side=side: any(flags) == side, input_columns=IS_GENERAL)
        for side in (False, True)
    )
    return concatenate_datasets([packed(part) for part in parts if len(part)]).shuffle(args.seed)


def _shuffled(dataset: Any, args: Any) -> Any:
    return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset


@dataclass(frozen=True)
class SourceCollator:
    """Another collator, whose batch also gets `IS_GENERAL` in the shape of `input_ids`."""

    collate: Callable[[list], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        flags = [torch.tensor(row.get(IS_GENERAL, [False] * len(row["input_ids"]))) for row in rows]
        batch = self.collate([{k: v for k, v in row.items() if k != IS_GENERAL} for row in rows])
        marks = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
        if "attention_mask" in batch:
            marks[batch["attention_mask"].bool()] = torch.cat(flags)
        else:  # TRL's packed rows, which it may join into one. It pads them on the right.
            joined = pad_sequence(flags if len(marks) > 1 else [torch.cat(flags)], batch_first=True)
            marks[:, : joined.shape[1]] = joined
        return {**batch, IS_GENERAL: marks}
