"""A column in bulk, whichever library holds it.

The route that a column takes may depend on all its cells, so every route reads a cell alike.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from offprints.shared.io.records.chunks import pc, to_numpy

_PLAIN = {str, bool, int, float, type(None)}  # Equal values of these types mean the same.
_UNREADABLE = object()


@dataclass(frozen=True)
class Coded:
    """Cells as indices into a list of values, so that each value is read only once."""

    values: Sequence[Any]
    codes: NDArray

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Coded":
        codes = self.codes[rows]
        if len(self.values) <= len(codes):
            return Coded(self.values, codes)
        used = coded(codes)
        return Coded([self.values[code] for code in used.values], used.codes)


@dataclass(frozen=True)
class Numbers:
    """Numbers or booleans. Where `gaps` is true, the value means nothing."""

    values: NDArray
    gaps: NDArray | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Numbers":
        return Numbers(self.values[rows], None if self.gaps is None else self.gaps[rows])


def as_column(column: Any) -> Any:
    """The cells in a form that can be sliced, by the column's declared type alone."""
    cells = getattr(column, "array", column)  # A Series of pandas holds one.
    if hasattr(cells, "categories"):
        gaps = cells.codes < 0 if cells.codes.min(initial=0) < 0 else None
        return _with_gaps(cells.categories.tolist(), cells.codes, gaps)
    if np.ma.isMaskedArray(cells) or hasattr(cells, "_mask"):  # Or a nullable array of pandas.
        values, gaps = np.ma.getdata(cells), np.ma.getmaskarray(cells)
        return Numbers(values, gaps) if _is_numeric(values) else cells.tolist()
    declared = getattr(cells, "dtype", None)
    if getattr(declared, "storage", None) == "pyarrow":
        return cells.__arrow_array__()
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if hasattr(cells, "__arrow_c_stream__") and str(declared) != "Object":  # Polars' own objects.
        with suppress(pa.ArrowException):  # It has types that Arrow lacks.
            return pa.chunked_array(cells)
    if isinstance(getattr(column, "dtype", None), np.dtype):
        return np.asarray(column)
    # A list stays one: NumPy would pick one type for all its cells.
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)


def numbers_in(cells: Any, *, gap_is_false: bool = False) -> Numbers | None:
    """The cells, if they are of a type of numbers or booleans. A gap may be given as false."""
    if isinstance(cells, Numbers):
        return cells
    if isinstance(cells, np.ndarray):
        return Numbers(cells) if _is_numeric(cells) else None
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        return None
    kind = cells.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
        return None
    cells = _whole(cells)
    if kind == pa.bool_() and gap_is_false and cells.null_count:
        return Numbers(_bits(cells, _octets(cells, 0) & _octets(cells, 1)))
    if kind == pa.bool_():
        values = _bits(cells, _octets(cells, 1))
    else:  # Converting would make floats of all integers, because of one gap.
        data = [None, cells.buffers()[1]]
        values = to_numpy(pa.Array.from_buffers(kind, len(cells), data, offset=cells.offset))
    return Numbers(values, _bits(cells, ~_octets(cells, 0)) if cells.null_count else None)


def texts_in(cells: Any) -> Any:
    """The cells as Arrow's strings, or None if they are not all text or gaps."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        if cells.type == pa.string_view():  # Polars' type, which few functions take.
            return _whole(cells.cast(pa.large_string()))
        return _whole(cells) if cells.type in (pa.string(), pa.large_string()) else None
    if isinstance(cells, list | tuple) or (isinstance(cells, np.ndarray) and cells.dtype == object):
        with suppress(pa.ArrowException, UnicodeError, TypeError):
            return pa.array(cells, pa.large_string(), from_pandas=True)
    return None


def coded(cells: Any) -> Coded:
    """The cells, with few values if many are equal."""
    if isinstance(cells, Coded):
        return cells
    if (numbers := numbers_in(cells)) is not None:
        return _coded_numbers(numbers)
    if (texts := texts_in(cells)) is not None:
        return _coded_characters(texts) or _coded_dictionary(_encode(texts))
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        with suppress(pa.ArrowException):  # Lists, for one, cannot be encoded.
            return _coded_dictionary(_encode(_whole(cells)))
        cells = _as_list(cells)
    elif isinstance(cells, np.ndarray):
        if cells.dtype.kind in "mM":  # As Python's objects, some would become integers.
            return _coded_by_sorting(cells)
        return coded(cells.tolist())
    if not set(map(type, cells)) <= _PLAIN:
        return Coded(cells, np.arange(len(cells)))
    code_of = {value: code for code, value in enumerate(dict.fromkeys(cells))}
    return Coded(list(code_of), np.fromiter(map(code_of.__getitem__, cells), np.intp, len(cells)))


def as_arrow(integers: NDArray) -> Any:
    """An Arrow array of them. Arrow's own function would import pandas."""
    data = [None, pa.py_buffer(np.ascontiguousarray(integers))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(integers.dtype), len(integers), data)


def has_byte(texts: Any, character: str) -> bool:
    """Whether any Arrow string may hold this ASCII character."""
    offsets, data = _layout(texts)
    return bool((data[offsets[0] : offsets[-1]] == ord(character)).any())


def first_bytes(texts: Any) -> NDArray:
    """Each Arrow string's first byte, or 0 if it is empty."""
    offsets, data = _layout(texts)
    if not len(data):
        return np.zeros(len(texts), np.uint8)
    return data.take(offsets[:-1], mode="clip") * (offsets[1:] > offsets[:-1])


def _layout(texts: Any) -> tuple[NDArray, NDArray]:
    """Where each Arrow string starts and the last one ends, and the bytes of all."""
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int32 if texts.type == pa.string() else np.int64)
    offsets = offsets[texts.offset : texts.offset + len(texts) + 1]
    return offsets, np.frombuffer(data or b"", np.uint8)


def _coded_characters(texts: Any) -> Coded | None:
    """Cells of at most one character, as most of a survey's are, need no hashing."""
    if texts.null_count or not len(texts):
        return None
    offsets, data = _layout(texts)
    data = data[offsets[0] : offsets[-1]]
    if len(data) > len(texts) or np.diff(offsets).max() > 1 or not data.all():
        return None
    codes = data if len(data) == len(texts) else first_bytes(texts)
    low, high = int(codes.min()), int(codes.max())
    return Coded([chr(byte) if byte else "" for byte in range(low, high + 1)], codes - low)


def _coded_numbers(numbers: Numbers) -> Coded:
    values = numbers.values
    if values.dtype.kind in "iu" and values.dtype.isnative:
        found = _coded_dictionary(_encode(as_arrow(values)))
    else:
        found = _coded_by_sorting(values)
    return _with_gaps(found.values, found.codes, numbers.gaps)


def _coded_by_sorting(values: NDArray) -> Coded:
    distinct, codes = np.unique(values, return_inverse=True)
    return Coded(list(distinct), codes)


def _with_gaps(values: Sequence[Any], codes: NDArray, gaps: NDArray | None) -> Coded:
    if gaps is None:
        return Coded(values, codes)
    return Coded([None, *values], (codes.astype(np.int32) + 1) * ~gaps)


def _encode(cells: Any) -> Any:
    return cells if pa.types.is_dictionary(cells.type) else pc.dictionary_encode(cells)


def _coded_dictionary(cells: Any) -> Coded:
    if len(cells.dictionary) > len(cells):  # A slice keeps the values of the whole column.
        used = coded(cells.indices)
        return Coded(_as_list(cells.dictionary.take(pa.array(used.values, pa.int64()))), used.codes)
    values, indices = _as_list(cells.dictionary), numbers_in(cells.indices)
    assert indices is not None
    return _with_gaps(values, indices.values, indices.gaps)


def _as_list(cells: Any) -> list[Any]:
    if (numbers := numbers_in(cells)) is not None and numbers.gaps is None:
        values = numbers.values  # A float32 must stay one.
        return list(values) if values.dtype.kind == "f" else values.tolist()
    try:
        return cells.to_pylist()
    except (ValueError, OverflowError):  # Such as a date after the year 9999. Only it is lost.
        if len(cells) == 1:
            return [_UNREADABLE]
        return _as_list(cells[: len(cells) // 2]) + _as_list(cells[len(cells) // 2 :])


def _whole(cells: Any) -> Any:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def _octets(cells: Any, buffer: int) -> NDArray:
    """The bytes of one of an Arrow array's bitmaps that hold its own bits."""
    octets = np.frombuffer(cells.buffers()[buffer] or b"", np.uint8)
    return octets[cells.offset // 8 : (cells.offset + len(cells)) // 8 + 1]


def _bits(cells: Any, octets: NDArray) -> NDArray:
    start = cells.offset % 8
    return np.unpackbits(octets, count=start + len(cells), bitorder="little")[start:].view(bool)


def _is_numeric(values: NDArray) -> bool:
    return values.dtype.kind in "biuf" and values.ndim == 1
