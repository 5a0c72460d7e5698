"""Whole columns of a user's table, read in bulk. It needs the extra `columns`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..text import source_name
from .chunks import Chunk, pc, plain_numbers, read_chunks, to_numpy, true_rows
from .numbers import SAMPLE_ROWS, decimal_mark, decimal_marks_of, parse_number
from .record import no_rows


def read_columns(
    path: Path | str, *, required: Sequence[str], keep: Collection[str] | None = None
) -> "Columns":
    """The table whose rows `iter_records` gives, by column.

    Args:
        path: As for `iter_records`.
        required: Likewise.
        keep: The only columns to hold in memory. By default, all.
    """
    chunks, sample, rows = [], [], 0
    for chunk in read_chunks(Path(path), required):
        if rows < SAMPLE_ROWS:
            sample += [column[: SAMPLE_ROWS - rows] for column in chunk.columns.values()]
        rows += len(chunk.places)
        kept = {name: part for name, part in chunk.columns.items() if keep is None or name in keep}
        chunks.append(replace(chunk, columns=kept))
    if not rows:
        raise no_rows(source_name(Path(path)), required)
    return Columns(source_name(Path(path)), chunks, sample)


class Columns:
    """A table's columns. Rows are counted from 0, and a cell that is missing is None.

    Attributes:
        names: In the file's order.
    """

    def __init__(self, source: str, chunks: Sequence[Chunk], sample: Sequence[Any]) -> None:
        self.names = list(dict.fromkeys(name for chunk in chunks for name in chunk.columns))
        self._source, self._chunks, self._sample = source, chunks, sample
        self._starts = np.cumsum([0, *(len(chunk.places) for chunk in chunks)]).tolist()

    def __len__(self) -> int:
        return self._starts[-1]

    def where(self, row: int) -> str:
        """A row's place, for messages: "scores.csv, line 3"."""
        chunk, offset = self._locate(row)
        return f"{self._source}, {chunk.unit} {chunk.places[offset]}"

    def value(self, name: str, row: int) -> Any:
        """One cell, as the file has it."""
        chunk, offset = self._locate(row)
        return (
            _as_list(chunk.columns[name][offset : offset + 1])[0] if name in chunk.columns else None
        )

    def numbers(self, name: str) -> NDArray[np.float64]:
        """What `column_numbers` gives."""

        def where(row: int) -> str:
            return f"{self.where(row)}: {name}"

        mark = decimal_mark(self._marked_cells(name), lambda: self._table_marks, where)
        numbers = np.empty(len(self))
        for start, part in self._parts(name):
            span, is_left = numbers[start : start + len(part)], np.ones(len(part), dtype=bool)
            if _is_text(part):
                rows, values = plain_numbers(part, mark)
                span[rows], is_left[rows] = values, False
            elif not isinstance(part, list):
                span[:], is_left[:] = to_numpy(part), False
            if is_left.any():
                cells, left = _as_list(part), np.flatnonzero(is_left).tolist()
                span[left] = [parse_number(cells[row], mark, start + row, where) for row in left]
        return numbers

    def categories(self, *names: str) -> tuple[NDArray[np.int64], list[str]]:
        """Columns of names or labels, so that each distinct one needs handling only once.

        Returns:
            Indices of shape `(rows, columns)`, and the distinct texts that they point to. A number
            in JSON or Parquet is written out, and a missing cell is an empty text.
        """
        texts = [_as_text(part) for name in names for _, part in self._parts(name)]
        encoded = pc.dictionary_encode(pa.concat_arrays(texts))
        indices = to_numpy(encoded.indices).astype(np.int64).reshape(len(names), -1).T
        return indices, encoded.dictionary.to_pylist()

    @cached_property
    def _table_marks(self) -> set[str]:
        return decimal_marks_of(value for column in self._sample for value in _as_list(column))

    def _locate(self, row: int) -> tuple[Chunk, int]:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._chunks[index], int(row) - self._starts[index]

    def _parts(self, name: str) -> Iterator[tuple[int, Any]]:
        """Each chunk's first row, and its part of a column."""
        for start, chunk in zip(self._starts, self._chunks, strict=False):
            yield (
                start,
                chunk.columns[name] if name in chunk.columns else [None] * len(chunk.places),
            )

    def _marked_cells(self, name: str) -> Iterator[tuple[int, object]]:
        """The rows and values of the cells that may show the decimal mark.

        Numbers like 1.234 and 1,234 could have either, so the first of each form stands for all.
        """
        for start, part in self._parts(name):
            if isinstance(part, list):
                yield from enumerate(part, start)
            elif _is_text(part):
                rows = _matching_rows(part, "[.,．，]")
                for mark in ".,":
                    alike = _matching_rows(part, rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
                    rows = np.setdiff1d(rows, alike[1:], assume_unique=True)
                for row in rows:
                    yield start + int(row), part[row].as_py()


def _matching_rows(texts: Any, pattern: str) -> NDArray[np.int64]:
    return true_rows(pc.match_substring_regex(texts, pattern))


def _is_text(part: Any) -> bool:
    return not isinstance(part, list) and part.type in (pa.string(), pa.large_string())


def _as_list(part: Any) -> list[Any]:
    return part if isinstance(part, list) else part.to_pylist()


def _as_text(part: Any) -> Any:
    if not isinstance(part, list) and not pa.types.is_floating(part.type):
        return pc.cast(part, pa.large_string())
    # JSON can hold half of a character, which Arrow cannot.
    texts = ("" if value is None else str(value) for value in _as_list(part))
    return pa.array([text.encode(errors="backslashreplace") for text in texts], pa.large_string())
