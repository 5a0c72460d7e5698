"""Preference pairs from a user's file or from a Hugging Face data set."""

import re
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from ..errors import InputError, first_line
from ..records import read_records
from ._rows import ORIGIN, RowScreen, check_columns, text_problem

_TEXTS = ("prompt", "chosen", "rejected")
_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")
_FILE_SUFFIX = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?|gz)$", re.IGNORECASE)
_QUOTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def is_file(source: str) -> bool:
    """Whether a source of data is meant as a file, which may be missing."""
    return Path(source).is_file() or (
        not Path(source).is_dir() and bool(_FILE_SUFFIX.search(source))
    )


def read_pairs(path: str, *, drop_bad_rows: bool = False) -> Dataset:
    """The pairs of a file. Each remembers its line, for any later message about it."""
    records = read_records(path, required=_TEXTS[1:])
    columns = [
        name
        for name in _TEXTS + _TEMPLATE_OPTIONS
        if any(name in record.fields for record in records)
    ]
    rows = [
        {ORIGIN: record.where, **{name: record.fields.get(name) for name in columns}}
        for record in records
    ]
    kind = type(next((row["chosen"] for row in rows if text_problem(row) is None), None))

    def problem(row: Any) -> str | None:
        if found := text_problem(row):
            return found
        if not isinstance(row["chosen"], kind):
            return "some rows are text and others are lists of messages"
        if kind is str and _QUOTED_MESSAGES.match(row["chosen"]):
            return "'chosen' is a list of messages written as text (JSON Lines holds real lists)"
        return None

    kept = [rows[index] for index in RowScreen(path, drop=drop_bad_rows).passing(rows, problem)]
    if not kept:
        raise InputError(f"{path}: no row is left to train on.")
    if "chat_template_kwargs" in columns:
        kept = [{**row, "chat_template_kwargs": row["chat_template_kwargs"] or {}} for row in kept]
    return Dataset.from_list(kept)


def load_pairs(
    name: str, *, split: str, config: str | None = None, streaming: bool = False
) -> Dataset | IterableDataset:
    """The pairs of a data set on the Hub, or in a folder."""
    try:
        if (Path(name) / "state.json").exists():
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
    check_columns(next(iter(dataset), ()), name)
    return dataset


def as_chat(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    """Make each prompt a user's turn, and each answer an assistant's."""
    if not isinstance(next(iter(dataset)).get("prompt"), str):
        raise InputError("--chat needs a column 'prompt' of plain text. Messages need no --chat.")

    def turns(row: dict[str, Any]) -> dict[str, Any]:
        roles = zip(_TEXTS, ("user", "assistant", "assistant"), strict=True)
        return {
            name: [{"role": role, "content": row[name]}]
            if isinstance(row[name], str)
            else row[name]
            for name, role in roles
        }

    return dataset.map(turns)
