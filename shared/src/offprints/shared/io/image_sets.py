"""A user's set of images and labels, from wherever it is, decoded only as it is needed."""

import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from ..errors import InputError
from ..threads import in_order
from .folders import files_under
from .image_tables import ImageTable, dataset_table, name_classes, parquet_table, path_table
from .images import StoredImage, find_images, is_image_file
from .records import Record
from .records.rows import is_parquet

Outcome = TypeVar("Outcome")
_LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label", "target")


@dataclass(frozen=True)
class ImageSet:
    """Images that are not decoded yet, with what is known of each.

    Attributes:
        names: What reports call each image: its path within the folder, or else its row.
        rows: Each image's place for messages, and its other columns. In a folder, the column
            `label` is the first folder in the image's path, or None.
        fetch: Gives the images with these increasing indices.
        class_names: The classes in the source's own order, if it has one.
        left_out: A folder's files that are no images.
    """

    names: list[str]
    rows: list[Record]
    fetch: Callable[[Sequence[int]], Iterator[StoredImage]]
    class_names: list[str] | None = None
    left_out: list[Path] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[StoredImage]:
        return self.fetch(range(len(self)))

    @property
    def labels(self) -> list[Any]:
        """Each image's class name or number, a list of them, or None."""
        column = _label_column(self.rows[0].fields)
        return [row.fields.get(column) for row in self.rows]

    def classes(self) -> tuple[list[str], list[int]]:
        """The names of the classes, and the number of each image's one class."""
        return number_classes(self.labels, self.class_names, lambda index: self.rows[index].where)

    def select(self, indices: Sequence[int]) -> "ImageSet":
        """The images with these increasing indices."""
        return ImageSet(
            [self.names[index] for index in indices],
            [self.rows[index] for index in indices],
            lambda chosen: self.fetch([indices[index] for index in chosen]),
            self.class_names,
            self.left_out,
        )

    def map(self, work: Callable[[StoredImage], Outcome], workers: int) -> Iterator[Outcome]:
        """Stream `work(image)` in order from several threads, as Pillow decodes without the GIL."""
        images = iter(self)
        chunks = iter(lambda: list(islice(images, 16)), [])
        return chain.from_iterable(in_order(lambda chunk: [*map(work, chunk)], chunks, workers))


def open_images(source: Any, *, root: Path | None = None) -> ImageSet:
    """List a set of images, without decoding any.

    Args:
        source: A folder of images or of Parquet shards; one image; a Parquet file with embedded
            images; a table of paths; a Hugging Face `Dataset`; a torchvision `ImageFolder`; or a
            sequence of paths or Pillow images, alone or paired with labels. A data set's own
            transform is not applied.
        root: The folder that a table's paths start from. By default the table's own.
    """
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), root)
    if isinstance(source, Mapping):
        raise InputError(f"The images are a dictionary of {list(source)!r:.80}. Give one split.")
    if hasattr(source, "iloc"):
        raise InputError(
            "The images are a pandas table. Give `datasets.Dataset.from_pandas(table)`, or save it "
            "as CSV or Parquet."
        )
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise InputError(
            f"The images are a {type(source).__name__}, which cannot be read twice. Give a folder, "
            "a Parquet file, a `Dataset` that is not streamed, or a list."
        )
    if not len(source):
        raise InputError("The data set holds no images.")
    if hasattr(source, "features") and hasattr(source, "with_format"):
        return _from_table(dataset_table(source), root or Path())
    return _from_sequence(getattr(source, "samples", source), getattr(source, "classes", None))


def number_classes(
    labels: Sequence[Any],
    class_names: Sequence[str] | None = None,
    where: Callable[[int], str] = "labels[{}]".format,
) -> tuple[list[str], list[int]]:
    """The names of the classes, and each label's number. Without `class_names` they are sorted."""
    for index, label in enumerate(labels):
        if not isinstance(label, str | int) or not str(label).strip():
            raise InputError(
                f"{where(index)}: the label is {label!r:.40}. Give one class, by name or number, "
                f"in a column {_LABEL_COLUMNS[0]!r} or as the image's folder."
            )
    if class_names is None:
        labels = [class_name(label) if isinstance(label, str) else label for label in labels]
        distinct = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
        class_names = list(dict.fromkeys(map(str, distinct)))
    numbers = {name: number for number, name in enumerate(class_names)}
    if unknown := [index for index, label in enumerate(labels) if str(label) not in numbers]:
        raise InputError(f"{where(unknown[0])}: {labels[unknown[0]]!r:.40} is none of the classes.")
    return list(class_names), [numbers[str(label)] for label in labels]


def class_name(label: object) -> str:
    """One spelling for labels that look alike: without outer spaces, and with accents composed."""
    return unicodedata.normalize("NFC", str(label).strip())


def _open_path(path: Path, root: Path | None) -> ImageSet:
    if path.is_dir():
        files = files_under(path)
        shards = [file for file in files if file.suffix.lower() == ".parquet"]
        if shards and not any(map(is_image_file, files)):
            return _from_table(parquet_table(shards), root or path)
        return _from_files(path, *find_images(path))
    if not path.exists():
        raise InputError(f"{path}: there is no such folder or file. Give the one with the images.")
    if is_image_file(path):
        return _from_files(path.parent, [path], [])
    table = parquet_table([path]) if is_parquet(path) else path_table(path)
    return _from_table(table, root or path.parent)


def _from_files(folder: Path, paths: list[Path], others: list[Path]) -> ImageSet:
    # A name that is not UTF-8 could be neither printed nor saved.
    names = [
        path.relative_to(folder).as_posix().encode(errors="replace").decode() for path in paths
    ]
    rows = [
        Record(str(path), {"label": name.split("/")[0] if "/" in name else None})
        for path, name in zip(paths, names, strict=True)
    ]

    def fetch(indices: Sequence[int]) -> Iterator[StoredImage]:
        return (StoredImage(paths[index], rows[index].where) for index in indices)

    return ImageSet(names, rows, fetch, left_out=others)


def _from_table(table: ImageTable, root: Path) -> ImageSet:
    def fetch(indices: Sequence[int]) -> Iterator[StoredImage]:
        for index, cell in zip(indices, table.cells(indices), strict=True):
            yield _stored(cell, table.rows[index].where, root)

    names = [path for path in table.paths if path]
    if len(set(names)) < len(table.rows):
        names = [row.where.removeprefix(f"{root}{os.sep}") for row in table.rows]
    class_names = table.class_names.get(_label_column(table.rows[0].fields))
    return ImageSet(names, table.rows, fetch, class_names)


def _from_sequence(items: Any, class_names: list[str] | None) -> ImageSet:
    def item(index: int) -> tuple[StoredImage, Any]:
        found = items[index]
        image, label = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
        return _stored(image, f"images[{index}]", Path()), label

    names, rows = [], []
    for index in range(len(items)):
        image, label = item(index)
        label = label.tolist() if hasattr(label, "tolist") else label
        label = name_classes(label, class_names, image.where) if class_names else label
        names.append(str(image.source) if isinstance(image.source, Path) else image.where)
        rows.append(Record(image.where, {"label": label}))
    return ImageSet(names, rows, lambda indices: (item(index)[0] for index in indices), class_names)


def _stored(cell: Any, where: str, root: Path) -> StoredImage:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes | Image.Image):
        return StoredImage(cell, where)
    if isinstance(cell, str | os.PathLike) and str(cell).strip():
        path = root / str(cell).strip().replace("\\", "/")
        return StoredImage(path, f"{where} ({path})")
    found = "empty" if cell is None or isinstance(cell, str) else f"a {type(cell).__name__}"
    raise InputError(
        f"{where}: the image is {found}. Give a path, a file's bytes or a Pillow image, without a "
        "transform."
    )


def _label_column(fields: Mapping[str, Any]) -> str:
    return next((name for name in _LABEL_COLUMNS if name in fields), "label")
