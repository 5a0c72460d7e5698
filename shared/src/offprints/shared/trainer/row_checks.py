"""Name the rows that cannot be trained on, before they turn into a NaN or a silent zero."""

from collections.abc import Iterable

from datasets import Dataset, IterableDataset

from ..errors import InputError
from ..io.pair_reader import ORIGIN, report_faults

PROBLEM = "_problem"  # The column that says what is wrong with a row, if anything.


def without_problems(
    dataset: Dataset | IterableDataset, name: str, *, drop: bool
) -> Dataset | IterableDataset:
    """Act on the column `PROBLEM`: now for a data set, and for a stream as its rows arrive.

    `name` is for rows that do not say where they came from.
    """

    def passing(problems: Iterable, origins: Iterable, start: int = 0) -> list[int]:
        rows = list(enumerate(zip(problems, origins, strict=True), start))
        faults = [
            f"{origin or f'{name}, row {i}'}: {found}" for i, (found, origin) in rows if found
        ]
        report_faults(faults, drop=drop)
        return [index for index, (found, _) in rows if not found]

    if isinstance(dataset, IterableDataset):
        return dataset.filter(
            lambda row, index: bool(passing([row[PROBLEM]], [row.get(ORIGIN)], index)),
            with_indices=True,
        ).remove_columns(PROBLEM)
    has_origins = ORIGIN in dataset.column_names
    kept = passing(
        dataset[PROBLEM][:], dataset[ORIGIN][:] if has_origins else [None] * len(dataset)
    )
    if not kept:
        raise InputError(f"{name}: no row is left to train on.")
    return (dataset if len(kept) == len(dataset) else dataset.select(kept)).remove_columns(PROBLEM)
