"""Tables with a column of images: Parquet, a Hugging Face `Dataset`, and tables of paths."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import InputError
from .records import Record, read_records
from .records.record import column_name, no_rows, to_record
from .records.rows import parquet_batches

IMAGE_COLUMNS = ("image", "img", "file_name", "filename", "file", "path", "image_path")
_ROWS_AT_ONCE = 64  # Of camera photos, that is a few hundred megabytes.


@dataclass(frozen=True)
class ImageTable:
    """A table, with all but its images in memory.

    Attributes:
        rows: The other columns. Class numbers are replaced by their names, where it stores those.
        paths: Each image's file name, if it has one.
        cells: Gives the images of the rows with these increasing indices, as paths or bytes.
        class_names: By column, where it stores them.
    """

    rows: list[Record]
    paths: list[str | None]
    cells: Callable[[Sequence[int]], Iterator[object]]
    class_names: dict[str, list[str]]


def path_table(path: Path) -> ImageTable:
    """CSV or JSON, with a column of paths."""
    rows = read_records(path, required=(), layouts=[[name] for name in IMAGE_COLUMNS])
    column = _image_column(rows[0].where, list(rows[0].fields), {})
    cells = [row.fields.pop(column, None) for row in rows]
    paths = [cell if isinstance(cell, str) else None for cell in cells]
    return ImageTable(rows, paths, lambda indices: (cells[index] for index in indices), {})


def parquet_table(files: Sequence[Path]) -> ImageTable:
    """One file, or the shards of one split."""
    splits = {re.sub(r"-\d+-of-\d+.*|[-_]?\d+$", "", file.stem) for file in files}
    splits |= {file.parent.name for file in files}
    if len(found := splits & {"train", "validation", "valid", "val", "dev", "test"}) > 1:
        raise InputError(
            f"{files[0].parent}: the Parquet files are of several splits, "
            f"{', '.join(sorted(found))}. Give one file, or a folder with one split."
        )
    shards = [_parquet_shard(file) for file in files]
    if any(shard.class_names != shards[0].class_names for shard in shards):
        raise InputError(f"{files[0].parent}: the Parquet files name different classes. Give one.")

    def cells(indices: Sequence[int]) -> Iterator[object]:
        start = 0
        for shard in shards:
            end = start + len(shard.rows)
            yield from shard.cells([index - start for index in indices if start <= index < end])
            start = end

    return ImageTable(
        [*chain.from_iterable(shard.rows for shard in shards)],
        [*chain.from_iterable(shard.paths for shard in shards)],
        cells,
        shards[0].class_names,
    )


def dataset_table(dataset: Any) -> ImageTable:
    """A `datasets.Dataset`, as it is stored: without its format and its transform."""
    features, stored = dataset.features.to_dict(), dataset.with_format("arrow")
    column = _image_column("The data set", dataset.column_names, features)
    images = stored.select_columns([column])

    def cells(indices: Sequence[int]) -> Iterator[object]:
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            yield from images[list(indices[start : start + _ROWS_AT_ONCE])][column].to_pylist()

    batches = stored.iter(_ROWS_AT_ONCE)
    return _arrow_table(batches, column, features, cells, lambda index: f"dataset[{index}]")


def _parquet_shard(file: Path) -> ImageTable:
    if (first := next(parquet_batches(file, 1), None)) is None:
        raise no_rows(file, ["image"])
    metadata = json.loads((first.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    column = _image_column(file, first.column_names, features)

    def cells(indices: Sequence[int]) -> Iterator[object]:
        wanted, start = set(indices), 0
        for batch in parquet_batches(file, _ROWS_AT_ONCE, [column]) if indices else ():
            here = [row for row in range(len(batch)) if start + row in wanted]
            yield from (batch[column][row].as_py() for row in here)
            if (start := start + len(batch)) > indices[-1]:
                return

    # Parquet stores each field of a struct apart, so the names are read without the pixels.
    light = [name for name in first.column_names if name != column]
    light.append(f"{column}.path" if _has_path(first[column]) else column)
    batches = parquet_batches(file, _ROWS_AT_ONCE, light)
    return _arrow_table(batches, column, features, cells, lambda index: f"{file}, row {index + 1}")


def _arrow_table(
    batches: Iterator[Any],
    column: str,
    features: dict[str, Any],
    cells: Callable[[Sequence[int]], Iterator[object]],
    place: Callable[[int], str],
) -> ImageTable:
    class_names = {
        column_name(name): names
        for name, feature in features.items()
        if (names := _class_names(feature))
    }
    rows, paths = [], []
    for batch in batches:
        images = batch[column]
        if _has_path(images):
            images = images.flatten()[images.type.get_field_index("path")]
        is_text = "string" in str(images.type) and not images.type.num_fields
        paths += images.to_pylist() if is_text else [None] * len(batch)
        for fields in batch.drop_columns([column]).to_pylist() or [{}] * len(batch):
            row = to_record(fields, place(len(rows)), ())
            for name, names in class_names.items():
                row.fields[name] = name_classes(row.fields.get(name), names, row.where)
            rows.append(row)
    return ImageTable(rows, paths, cells, class_names)


def name_classes(label: Any, names: Sequence[str], where: str) -> Any:
    """A class number, or a list of them, by name. -1 is a row without a label."""
    if isinstance(label, list):
        return [name_classes(number, names, where) for number in label]
    if label is None or label == -1:
        return None
    if isinstance(label, int) and not 0 <= label < len(names):
        raise InputError(f"{where}: the label is {label}, but there are {len(names)} classes.")
    return names[label] if isinstance(label, int) else label


def _class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, list):  # As older releases of `datasets` wrote a list of labels.
        return _class_names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return feature["names"]
    return _class_names(feature["feature"]) if "feature" in feature else None


def _has_path(images: Any) -> bool:
    return any(images.type.field(index).name == "path" for index in range(images.type.num_fields))


def _image_column(source: object, columns: Sequence[str], features: dict[str, Any]) -> str:
    declared = [
        name
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "Image" and name in columns
    ]
    by_name = {column_name(name): name for name in declared or columns}
    found = [by_name[name] for name in IMAGE_COLUMNS if name in by_name][:1] or declared
    if len(found) != 1:
        raise InputError(
            f"{source}: which column holds the images? It has "
            f"{', '.join(map(repr, columns)):.200}. Name that one 'image'."
        )
    return found[0]
