"""Preference pairs from a user's file or from a Hugging Face data set."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from ..errors import InputError, first_line
from ..io.records import read_records
from .row_checks import ORIGIN, Row, RowFilter, check_columns, text_problem

TEXT_COLUMNS = ("prompt", "chosen", "rejected")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_FILE_SUFFIX = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?|gz)$", re.IGNORECASE)
_QUOTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def is_file(source: str) -> bool:
    """Whether a source of data is meant as a file, which may be missing."""
    return Path(source).is_file() or (
        not Path(source).is_dir() and bool(_FILE_SUFFIX.search(source))
    )


def has_splits(source: str) -> bool:
    """Whether a source of data is more than one table."""
    return not is_file(source) and not (Path(source) / "state.json").exists()


def read_pairs(path: str, *, drop_bad_rows: bool = False) -> Dataset:
    """The pairs of a file. Each remembers its line, for any later message about it."""
    records = read_records(path, required=TEXT_COLUMNS[1:])
    check_columns(records[0].fields, records[0].where)
    columns = [
        name
        for name in TEXT_COLUMNS + TEMPLATE_COLUMNS
        if any(name in record.fields for record in records)
    ]
    rows = [
        {ORIGIN: record.where, **{name: record.fields.get(name) for name in columns}}
        for record in records
    ]
    kept = [rows[index] for index in valid_rows(rows, path, drop=drop_bad_rows)]
    if "chat_template_kwargs" in columns:
        kept = [{**row, "chat_template_kwargs": row["chat_template_kwargs"] or {}} for row in kept]
    try:
        return Dataset.from_list(kept)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path}: its rows do not make one table ({first_line(error):.80}). Give each field of "
            "a message the same type in all rows."
        ) from error


def valid_rows(rows: Sequence[Row], name: str, *, drop: bool) -> list[int]:
    """The indices of the rows that are pairs. Any other is an error, or a warning with `drop`."""
    kind = type(next((row["chosen"] for row in rows if text_problem(row) is None), None))

    def problem(row: Row) -> str | None:
        if found := text_problem(row):
            return found
        if not isinstance(row["chosen"], kind):
            return "some rows are text and others are lists of messages"
        if kind is str and _QUOTED_MESSAGES.match(row["chosen"]):
            return "'chosen' is a list of messages written as text (JSON Lines holds real lists)"
        return None

    if not (kept := RowFilter(name, drop=drop).passing(rows, problem)):
        raise InputError(f"{name}: no row is left to train on.")
    return kept


def load_pairs(
    name: str, *, split: str, config: str | None = None, streaming: bool = False
) -> Dataset | IterableDataset:
    """The pairs of a data set on the Hub, or in a folder."""
    dataset = load_split(name, split=split, config=config, streaming=streaming)
    check_columns(next(iter(dataset), {}), name)
    return dataset


def load_split(
    name: str, *, split: str, config: str | None = None, streaming: bool = False
) -> Dataset | IterableDataset:
    """A data set on the Hub or in a folder, whatever its columns."""
    try:
        if not has_splits(name):
            dataset = Dataset.load_from_disk(name)
        elif (Path(name) / "dataset_dict.json").exists():
            dataset = Dataset.load_from_disk(str(Path(name) / split))
        else:
            dataset = datasets.load_dataset(name, config, split=split, streaming=streaming)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the split {split!r} of {name!r}: {first_line(error).rstrip('.')}. Give a "
            "preference file, or the name of a Hugging Face data set."
        ) from error
    return dataset


def as_chat(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    """Make each prompt a user's turn, and each answer an assistant's."""
    first = next(iter(dataset))
    if not all(isinstance(first.get(name), str) for name in TEXT_COLUMNS):
        raise InputError(
            "--chat needs prompt, chosen and rejected as text. Messages need no --chat."
        )

    def turns(row: dict[str, Any]) -> dict[str, Any]:
        roles = zip(TEXT_COLUMNS, ("user", "assistant", "assistant"), strict=True)
        return {name: [{"role": role, "content": row[name]}] for name, role in roles}

    return dataset.map(turns)
