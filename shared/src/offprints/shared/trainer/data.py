"""Preference pairs from a Hugging Face data set."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, DatasetDict, IterableDataset

from ..errors import InputError, first_line
from ..io.pair_reader import ORIGIN, PairReader, has_splits, report_faults
from ..io.pairs import Row, RowError, as_pair, renamed
from .tables import exact_rows, to_dataset

_ROWS_TO_JUDGE_A_STREAM = 1000


def read_dataset(
    reader: PairReader, dataset: Dataset | IterableDataset, name: str
) -> Dataset | IterableDataset:
    """The pairs of a data set. A stream's are read and checked as they arrive."""
    if isinstance(dataset, Dataset):
        return to_dataset(reader.rows(list(exact_rows(dataset)), name))
    chat = reader.is_chat(islice(exact_rows(dataset), _ROWS_TO_JUDGE_A_STREAM))

    def pairs() -> Iterator[Row]:
        for index, row in enumerate(exact_rows(dataset)):
            origin = f"{name}, row {index}"
            try:
                yield {ORIGIN: origin, **as_pair(renamed(row, reader.columns), chat=chat)}
            except RowError as error:
                report_faults([f"{origin}: {error}"], drop=reader.drop_bad_rows)

    return IterableDataset.from_generator(pairs)


def load_split(
    name: str, *, split: str, config: str | None = None, streaming: bool = False, **options: Any
) -> Any:
    """A data set on the Hub or in a folder, whatever its columns. `options` go to the loader."""
    try:
        if not has_splits(name):
            return Dataset.load_from_disk(name)
        if (Path(name) / "dataset_dict.json").exists():
            saved = DatasetDict.load_from_disk(name)
            if split not in saved:
                raise ValueError(f"it has only {', '.join(map(str, saved))}")
            return saved[split]
        return datasets.load_dataset(name, config, split=split, streaming=streaming, **options)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the split {split!r} of {name!r}: {first_line(error).rstrip('.')}. Give a "
            "preference file, or the name of a Hugging Face data set."
        ) from error
