"""Preference pairs from a user's file or from a Hugging Face data set."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from ..errors import InputError, first_line
from ..io.pairs import (
    Row,
    RowError,
    as_pair,
    is_dialogue,
    needs_template,
    pair_layouts,
    renamed,
    with_prompt,
    without_padding,
)
from ..io.records import iter_records
from .row_checks import ORIGIN, report_faults
from .tables import exact_rows, to_dataset

_FILE_SUFFIX = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?|gz)$", re.IGNORECASE)
_ROWS_TO_JUDGE_A_STREAM = 1000


@dataclass(frozen=True)
class PairReader:
    """Brings rows of any shape into TRL's, each with its `ORIGIN`.

    Args:
        chat: Whether texts become conversations. By default they do if any row has a part that only
            a conversation can hold, or if the rows are dialogues and the model `has_template`.
        columns: A user's names for prompt, chosen, rejected, system and tools.
        drop_bad_rows: Leave them out with a warning, instead of raising.
    """

    chat: bool | None = None
    columns: Mapping[str, str] | None = None
    drop_bad_rows: bool = False
    has_template: bool = True

    def rows(self, rows: Sequence[Row], name: str) -> list[dict[str, Any]]:
        """The pairs among these rows. `name` is the place of those that have no `ORIGIN`."""
        blank = dict.fromkeys(column for row in rows for column in row)
        # With all columns in each row, a missing prompt does not pass for an implicit one.
        rows = [{**blank, **row} for row in rows]
        chat, pairs, faults = self._is_chat(rows), [], []
        has_text = [isinstance(row.get("chosen"), str) for row in rows if row.get("chosen")]
        for index, row in enumerate(rows):
            origin = row.get(ORIGIN) or f"{name}, row {index}"
            try:
                is_other = isinstance(row.get("chosen"), list | dict if all(has_text[:1]) else str)
                if is_other and not self.chat:
                    raise RowError("some rows are text and others are lists of messages")
                pairs.append({ORIGIN: origin, **as_pair(renamed(row, self.columns), chat=chat)})
            except RowError as error:
                faults.append(f"{origin}: {error}")
        report_faults(faults, drop=self.drop_bad_rows, has_good_rows=bool(pairs))
        if not pairs:
            raise InputError(f"{name}: there are no rows.")
        is_mixed = len({"prompt" in pair for pair in pairs}) > 1
        return list(map(with_prompt, pairs)) if is_mixed else pairs

    def file(self, path: str | Path) -> list[dict[str, Any]]:
        """The pairs of a file."""
        return self.rows(file_rows(path, self.columns), str(path))

    def dataset(self, dataset: Dataset | IterableDataset, name: str) -> Dataset | IterableDataset:
        """The pairs of a data set. A stream's are read and checked as they arrive."""
        if isinstance(dataset, Dataset):
            return to_dataset(self.rows(list(exact_rows(dataset)), name))
        chat = self._is_chat(islice(exact_rows(dataset), _ROWS_TO_JUDGE_A_STREAM))

        def pairs() -> Iterator[Row]:
            for index, row in enumerate(exact_rows(dataset)):
                origin = f"{name}, row {index}"
                try:
                    yield {ORIGIN: origin, **as_pair(renamed(row, self.columns), chat=chat)}
                except RowError as error:
                    report_faults([f"{origin}: {error}"], drop=self.drop_bad_rows)

        return IterableDataset.from_generator(pairs)

    def _is_chat(self, rows: Iterable[Row]) -> bool:
        if self.chat is not None:
            return self.chat
        is_meant = is_dialogue if self.has_template else needs_template
        try:
            return any(is_meant(renamed(row, self.columns)) for row in rows)
        except RowError:  # It is reported with its row.
            return False


def is_file(source: str) -> bool:
    """Whether a source of data is meant as a file, which may be missing."""
    return Path(source).is_file() or (
        not Path(source).is_dir() and bool(_FILE_SUFFIX.search(source))
    )


def has_splits(source: str) -> bool:
    """Whether a source of data is more than one table."""
    return not is_file(source) and not (Path(source) / "state.json").exists()


def file_rows(path: str | Path, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    """All the columns of a file of pairs, and each row's `ORIGIN`."""
    records = iter_records(path, layouts=pair_layouts(columns))
    rows = [{ORIGIN: record.where, **record.fields} for record in records]
    if Path(path).suffix.lower() != ".parquet":
        return rows
    return [{name: without_padding(value) for name, value in row.items()} for row in rows]


def load_split(
    name: str, *, split: str, config: str | None = None, streaming: bool = False, **options: Any
) -> Any:
    """A data set on the Hub or in a folder, whatever its columns. `options` go to the loader."""
    try:
        if not has_splits(name):
            return Dataset.load_from_disk(name)
        if (Path(name) / "dataset_dict.json").exists():
            return Dataset.load_from_disk(str(Path(name) / split))
        return datasets.load_dataset(name, config, split=split, streaming=streaming, **options)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the split {split!r} of {name!r}: {first_line(error).rstrip('.')}. Give a "
            "preference file, or the name of a Hugging Face data set."
        ) from error
