"""Batches of rows, from whatever holds the records."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.text import content_suffix

from .batch import SILENTLY, Batch, Reading, find_columns
from .cells import normalise_name
from .columns import as_column, coded
from .other_rows import totals_label
from .private_csv import csv_batches

_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_LOOSE_CELLS = 200_000  # Python objects in memory at once.


def batches(
    records: Any, names: Sequence[Hashable], reading: Reading, rows: int
) -> Iterator[Batch]:
    """The named columns, at most `rows` at a time. Rows without names have cells in this order."""
    path = Path(records) if isinstance(records, str | os.PathLike) else None
    if path and path.is_dir():
        raise InputError(f"{path} is a folder. Save its records as one file.")
    if path and not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path.")
    if path and content_suffix(path) in _TEXT_SUFFIXES:
        parsed = _one_ahead(csv_batches(path, names, reading))
        return (part for batch in parsed for part in batch.split(rows))
    if path and path.suffix.lower() != ".parquet":
        raise InputError(
            f"{path}: records are read from CSV or TSV, which may be gzipped, or from Parquet. "
            "Save them as one of those."
        )
    for option in ("header_line", "header_rows", "row_names", "multiline"):
        if getattr(reading, option) != getattr(Reading, option):
            raise InputError(f"{option} is for a CSV or TSV file. Leave it out.")
    if path:
        return _from_parquet(path, names, rows)
    if _is_frame(records) or isinstance(records, Mapping):
        return _from_frame(records, names, reading).split(rows)
    if isinstance(records, np.ndarray):
        return _from_frame(_by_name(records, names), names, reading).split(rows)
    # These are iterable, but not by rows of cells: a lone column, a sparse matrix, an open file,
    # and a frame's groups.
    is_other = hasattr(records, "shape") or hasattr(records, "readline")
    if is_other or not isinstance(records, Iterable) or "GroupBy" in type(records).__name__:
        raise InputError(
            f"records is a {type(records).__name__}. Give a DataFrame, the path of a file, an "
            "array, or rows. For counts by group, give the whole frame and `by`."
        )
    return _from_stream(records, names, reading, rows)


def _one_ahead(source: Iterator[Batch]) -> Iterator[Batch]:
    """Parse the next batch while this one is counted."""

    def parse() -> Batch | None:
        return next(source, None)

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(parse)
        while (batch := coming.result()) is not None:
            coming = pool.submit(parse)
            yield batch


def _is_frame(item: Any) -> bool:
    """That of pandas, Polars, Arrow or Hugging Face's Datasets."""
    return hasattr(item, "shape") and (hasattr(item, "columns") or hasattr(item, "column_names"))


def _by_name(array: NDArray, names: Sequence[Hashable]) -> dict[Hashable, Any]:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.ndim != 2 or array.shape[1] != len(names):
        raise InputError(
            f"An array of records needs a row for each, and the {len(names)} columns "
            f"{', '.join(map(str, names)):.200}."
        )
    return dict(zip(names, (array.A if isinstance(array, np.matrix) else array).T, strict=True))


def _from_frame(table: Any, names: Sequence[Hashable], reading: Reading, first: int = 0) -> Batch:
    if isinstance(table, Mapping):
        header = list(table)
    else:
        header = list(table.column_names if hasattr(type(table), "column_names") else table.columns)
    places = find_columns(names, header, "records")
    columns = [table[header[place]] for place in places]
    if not all(_is_column(column) for column in columns):
        raise InputError("A mapping of records needs a list of cells under each name.")
    if len(set(map(len, columns))) > 1:
        raise InputError("The columns of the records differ in length. Make them equally long.")
    cells = dict(zip(names, map(as_column, columns), strict=True))
    batch = Batch(cells, lambda row: f"row {first + row}")
    if not (reading.refuses and len(batch) and _is_frame(table)):
        return batch
    # As in a file, but only to refuse: what is left out silently must not depend on its place.
    name_at = dict(zip(places, names, strict=True))
    titles = [(name_at.get(0), table[header[0]])] if header.count(header[0]) == 1 else []
    titles += [(None, table.index)] if hasattr(type(table), "iloc") else []
    for name, column in titles:
        label = _last_text(as_column(getattr(column, "iloc", column)[-1:]))
        if totals_label([label]) == 0:
            others = [_last_text(column) for other, column in cells.items() if other != name]
            if totals_label([label, *others]) == 0:
                return replace(batch, labelled={len(batch) - 1: name})
    return batch


def _is_column(column: Any) -> bool:
    has_rows = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
    return has_rows and not isinstance(column, str | Mapping)


def _last_text(column: Any) -> str:
    last = coded(column[len(column) - 1 :])
    return value if isinstance(value := last.values[last.codes[0]], str) else ""


def _from_parquet(path: Path, names: Sequence[Hashable], rows: int) -> Iterator[Batch]:
    import pyarrow.parquet  # It is slow to import.

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            header, first = file.schema_arrow.names, 1
            titles = [header[place] for place in find_columns(names, header, str(path))]
            for part in file.iter_batches(rows, columns=list(dict.fromkeys(titles))):
                columns = {name: part[title] for name, title in zip(names, titles, strict=True)}
                yield Batch(columns, lambda row, first=first: f"{path}, row {first + row}")
                first += len(part)
    except (pa.ArrowException, OSError):  # The error may hold private bytes.
        raise InputError(f"{path}: this is no whole Parquet file. Save it again.") from None


def _from_stream(
    items: Iterable[Any], names: Sequence[Hashable], reading: Reading, rows: int
) -> Iterator[Batch]:
    """Rows one by one, or frames one after another."""
    done, step = 0, min(rows, max(1000, _LOOSE_CELLS // len(names)))
    reader = _RowReader(names, reading)
    for are_frames, run in groupby(items, _is_frame):
        if are_frames:
            for frame in run:
                yield from (batch := _from_frame(frame, names, reading, done)).split(rows)
                done += len(batch)
            continue
        while found := [reader.cells(row, at) for at, row in enumerate(islice(run, step), done)]:
            columns = zip(*[cells or [None] * len(names) for cells in found], strict=True)
            yield Batch(
                dict(zip(names, columns, strict=True)),
                lambda row, first=done: f"row {first + row}",
                skipped=[index for index, cells in enumerate(found) if cells is None],
            )
            done += len(found)
    if reader.unseen and reading.refuses:
        name = next(name for name in names if name in reader.unseen)
        raise InputError(
            f"No row has a {name!r}. Correct the keys' spelling, or count it as no {SILENTLY}."
        )


class _RowReader:
    """Takes the named cells from rows.

    Attributes:
        unseen: The names that no mapping has had as a key. None before the first mapping.
    """

    def __init__(self, names: Sequence[Hashable], reading: Reading) -> None:
        self._names, self._known, self._refuses = names, set(names), reading.refuses
        self._loose = [normalise_name(str(name)) for name in names]
        self.unseen: set[Hashable] | None = None

    def cells(self, row: Any, number: int) -> list[Any] | None:
        """None for a row that is silently left out."""
        if isinstance(row, Set):
            if self._refuses and not row <= self._known:
                raise InputError(
                    f"row {number}: its set holds a name that is no column of the poset. Correct "
                    f"it, or ignore such names {SILENTLY}."
                )
            return [name in row or None for name in self._names]
        if not isinstance(row, Mapping) and hasattr(type(row), "keys"):
            row = dict(row)  # A Series, or a database's row.
        elif hasattr(type(row), "_asdict"):
            row = row._asdict()
        if isinstance(row, Mapping):
            return self._by_key(row)
        row = row.tolist() if isinstance(row, np.ndarray) else row
        if isinstance(row, list | tuple) and len(row) == len(self._names):
            return list(row)
        if self._refuses:
            raise InputError(
                f"row {number}: it is a {type(row).__name__}, and does not have one cell for each "
                f"of {', '.join(map(str, self._names)):.200}. Give a mapping or such a list, or "
                f"leave it out {SILENTLY}."
            )
        return None

    def _by_key(self, row: Mapping[Any, Any]) -> list[Any]:
        if all(name in row for name in self._names):
            self.unseen = set()
            return [row[name] for name in self._names]
        loose = {normalise_name(key): cell for key, cell in row.items() if isinstance(key, str)}
        pairs = list(zip(self._names, self._loose, strict=True))
        absent = {name for name, key in pairs if name not in row and key not in loose}
        self.unseen = absent if self.unseen is None else absent & self.unseen
        return [row[name] if name in row else loose.get(key) for name, key in pairs]
