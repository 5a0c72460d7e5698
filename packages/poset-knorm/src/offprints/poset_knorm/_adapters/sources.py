"""Batches of rows, from whatever holds the records."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from .batch import Batch, batch_rows, find_columns
from .cells import normalise_name
from .private_csv import table_batches


def batches(
    records: Any, names: Sequence[Hashable], header_line: int, decimal: str | None
) -> Iterator[Batch]:
    """The named columns. Rows without names have their cells in this order."""
    if isinstance(records, str | os.PathLike):
        return table_batches(Path(records), names, header_line, decimal)
    if header_line != 1:
        raise InputError("header_line is for a file. Leave it out.")
    if _is_frame(records) or isinstance(records, Mapping):
        return _from_columns(records, names)
    if isinstance(records, np.ndarray) and records.dtype.names:
        return _from_columns({name: records[name] for name in records.dtype.names}, names)
    if isinstance(records, np.ndarray):
        if records.ndim != 2 or records.shape[1] != len(names):
            raise InputError(
                f"An array of records needs a row for each, and the {len(names)} columns "
                f"{', '.join(map(str, names)):.200}."
            )
        array = records.A if isinstance(records, np.matrix) else records
        return _from_columns(dict(zip(names, array.T, strict=True)), names)
    # A lone column, a sparse matrix and an open file are iterable, but not by rows of cells.
    if not isinstance(records, Iterable) or hasattr(records, "shape") or hasattr(records, "read"):
        raise InputError(
            f"records is a {type(records).__name__}. Give a DataFrame, the path of a CSV file, "
            "an array, or rows."
        )
    return _from_stream(records, names)


def _is_frame(item: Any) -> bool:
    """That of pandas, Polars, Arrow or Hugging Face's Datasets."""
    return hasattr(item, "shape") and (hasattr(item, "columns") or hasattr(item, "column_names"))


def _from_columns(table: Any, names: Sequence[Hashable]) -> Iterator[Batch]:
    if isinstance(table, Mapping):
        header = list(table)
    else:
        header = list(table.column_names if hasattr(type(table), "column_names") else table.columns)
    columns = [table[header[place]] for place in find_columns(names, header, "records")]
    if not all(
        hasattr(column, "__len__") and not isinstance(column, str | Mapping) for column in columns
    ):
        raise InputError("A mapping of records needs a list of cells under each name.")
    if len(set(map(len, columns))) > 1:
        raise InputError("The columns of the records differ in length. Make them equally long.")
    # A list stays one: NumPy would pick one type for all its cells.
    columns = [
        _as_array(column) if hasattr(column, "__array__") else list(column) for column in columns
    ]
    rows, step = range(len(columns[0])), batch_rows(len(names))
    for start in rows[::step]:
        cells = [column[start : start + step] for column in columns]
        yield Batch(dict(zip(names, cells, strict=True)), rows[start : start + step])


def _as_array(column: Any) -> Any:
    """By its declared type alone. With a gap, NumPy would convert the other cells differently."""
    declared = column.dtype if hasattr(column, "dtype") else getattr(column, "type", None)
    is_float = str(declared).lower().startswith(("float", "double", "halffloat"))
    if (is_float or isinstance(declared, np.dtype)) and not np.ma.isMaskedArray(column):
        return np.asarray(column)
    for name in ("to_pylist", "tolist", "to_list"):
        if hasattr(column, name):
            return getattr(column, name)()
    return list(column)


def _from_stream(items: Iterable[Any], names: Sequence[Hashable]) -> Iterator[Batch]:
    """Rows one by one, or frames one after another."""
    done = 0
    for are_frames, run in groupby(items, _is_frame):
        if are_frames:
            yield from chain.from_iterable(_from_columns(frame, names) for frame in run)
            continue
        while rows := [_cells_of(row, names) for row in islice(run, batch_rows(len(names)))]:
            columns = zip(*[cells or [None] * len(names) for cells in rows], strict=True)
            yield Batch(
                dict(zip(names, columns, strict=True)),
                range(done, done + len(rows)),
                broken=[index for index, cells in enumerate(rows) if cells is None],
            )
            done += len(rows)


def _cells_of(row: Any, names: Sequence[Hashable]) -> list[Any] | None:
    if isinstance(row, Set):
        return [name in row or None for name in names]
    if not isinstance(row, Mapping) and hasattr(
        type(row), "keys"
    ):  # A Series, or a database's row.
        row = dict(row)
    elif hasattr(type(row), "_asdict"):
        row = row._asdict()
    if isinstance(row, Mapping):
        if all(name in row for name in names):
            return [row[name] for name in names]
        loose = {normalise_name(key): cell for key, cell in row.items() if isinstance(key, str)}
        return [
            row[name] if name in row else loose.get(normalise_name(str(name))) for name in names
        ]
    if isinstance(row, np.ndarray):
        row = row.tolist()
    return list(row) if isinstance(row, list | tuple) and len(row) == len(names) else None
