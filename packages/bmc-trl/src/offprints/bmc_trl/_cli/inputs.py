"""The rows that `bridge` reads, from a user's file or a Hugging Face data set."""

from collections.abc import Sequence
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.pair_reader import has_splits, is_file
from offprints.shared.io.pairs import without_padding
from offprints.shared.io.records import iter_records

from .._adapters.rows import fill_missing_columns
from .._method.request import Row


def read_rows(
    source: str, *, split: str | None, layouts: Sequence[Sequence[str]]
) -> tuple[list[Row], list[str]]:
    """The rows with all their columns, and each row's location for error messages."""
    if split and not has_splits(source):
        raise InputError(f"{source} has no splits. Leave out --split.")
    if not is_file(source):  # Only this needs `datasets`, which takes most of a second to import.
        from offprints.shared.trainer.data import load_split

        from .._adapters.datasets import dataset_rows

        return dataset_rows(load_split(source, split=split or "train"), source)
    records = list(iter_records(source, layouts=layouts))
    rows = [record.fields for record in records]
    if Path(source).suffix.lower() == ".parquet":
        rows = [{name: without_padding(value) for name, value in row.items()} for row in rows]
    return fill_missing_columns(rows), [record.where for record in records]
