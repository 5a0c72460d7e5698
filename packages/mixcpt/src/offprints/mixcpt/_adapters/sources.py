"""Rows from files, folders, data sets on the Hub and objects in memory, one at a time."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.hub import HubDataset
from offprints.shared.io.pairs import without_padding
from offprints.shared.io.records import Record, column_name
from offprints.shared.trainer.tables import exact_rows

from .files import DOCUMENT_SUFFIXES, SUFFIXES, TABLE_SUFFIXES, file_records, is_stray, suffix_of
from .folders import Skipped, corpus_files, report_skipped

# A path or a Hub name; rows with named values; or a list of any of these.
Source = str | os.PathLike[str] | Iterable[Any]


def source_records(
    source: Source,
    name: str,
    *,
    layouts: Sequence[Sequence[str]],
    text_column: str | None = None,
    exclude: Sequence[str] = (),
) -> Iterator[Record]:
    """Each row of a source, with its location for error messages.

    Args:
        source: See `Source`.
        name: What to call rows that are in memory.
        layouts: The sets of columns that would do, by which a table's header is found.
        text_column: The column that a text file's content goes into, if text files are documents.
        exclude: Patterns for what is left out of a folder.
    """
    for number, item in enumerate(_items(source)):
        if isinstance(item, str | os.PathLike):
            yield from _path_records(os.fspath(item), layouts, text_column, exclude)
        elif isinstance(item, Mapping):
            yield _record(f"{name}, row {number}", item)
        elif isinstance(item, Iterable) and not isinstance(item, bytes):
            yield from source_records(
                item, f"{name}[{number}]", layouts=layouts, text_column=text_column, exclude=exclude
            )
        else:
            raise InputError(f"{name}, row {number}: {item!r:.40} is no path and no dictionary.")


def named_paths(source: Source | None) -> list[Path]:
    """The files and folders that a source names."""
    named = source if isinstance(source, list | tuple) else [source]
    return [Path(item) for item in named if isinstance(item, str | os.PathLike)]


def check_no_overlap(out: Path, owned: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse an input that holds `out`, or that lies in one of the `owned` paths to be written."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the output.")
    owned = [path.resolve() for path in owned]
    for path in inputs:
        place = path.resolve()
        if out.resolve().is_relative_to(place) or any(map(place.is_relative_to, owned)):
            raise InputError(f"{path} is read, and {out} overlaps it. Write somewhere else.")


def source_digest(
    source: Source | None, name: str, limit: int | None, exclude: Sequence[str]
) -> str:
    """A hash of a source's content. For a data set on the Hub, see `hub_commits`."""
    if isinstance(source, Iterator):
        raise InputError(f"`{name}` can be read only once. Give a list, a data set or a path.")
    digest, rows = hashlib.sha256(), 0
    for item in () if source is None else _items(source):
        if isinstance(item, Mapping) or not isinstance(item, str | os.PathLike | Iterable):
            digest.update(ascii(_to_builtins(item) if isinstance(item, Mapping) else item).encode())
            if (rows := rows + 1) == limit:
                break
        elif not isinstance(item, str | os.PathLike):
            digest.update(source_digest(item, name, limit, exclude).encode())
        elif not os.path.exists(item):  # noqa: PTH110 - a long text makes `Path.exists` raise.
            digest.update(ascii(os.fspath(item)).encode())
        else:
            seen = set()
            for path in (
                corpus_files(Path(item), exclude)[0] if Path(item).is_dir() else [Path(item)]
            ):
                if suffix_of(path) in SUFFIXES or path.name == "state.json":
                    with path.open("rb") as file:
                        content = hashlib.file_digest(file, "sha256").digest()
                    is_copy = content in seen and suffix_of(path) in DOCUMENT_SUFFIXES
                    digest.update(b"" if is_copy else content)
                    seen.add(content)
    return digest.hexdigest()


def hub_commits(source: Source | None) -> list[str | None]:
    """The commit at which each data set of a source stands on the Hub."""
    if isinstance(source, list | tuple):
        return [commit for item in source for commit in hub_commits(item)]
    if not (isinstance(source, str | os.PathLike) and (on_hub := _on_hub(os.fspath(source)))):
        return []
    from huggingface_hub import dataset_info

    try:
        return [dataset_info(on_hub.name).sha]
    except Exception as error:  # Its HTTP library's errors share no other base.
        raise InputError(
            f"{source} is no file or folder, and cannot be found on the Hugging Face Hub: "
            f"{first_line(error).rstrip('.')}. A data set is given as OWNER/NAME:CONFIG:SPLIT."
        ) from error


def _items(source: Any) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike):
        return [source]
    if isinstance(source, Mapping):
        raise InputError(
            f"Found a dictionary with the keys {', '.join(map(repr, source)):.80}, where rows "
            'belong. Give one split, such as `data["train"]`, or a list of rows.'
        )
    if hasattr(source, "iloc"):  # A DataFrame, whose objects may come from Arrow.
        rows = map(_to_builtins, source.to_dict("records"))
        return ({name: without_padding(row[name]) for name in row} for row in rows)
    is_transformed = isinstance(source, Dataset) and source.format["type"] == "custom"
    is_table = isinstance(source, Dataset | IterableDataset) and not is_transformed
    return exact_rows(source) if is_table else source


def _path_records(
    place: str, layouts: Sequence[Sequence[str]], text_column: str | None, exclude: Sequence[str]
) -> Iterator[Record]:
    """The rows of a file, a folder, a saved data set, or a data set on the Hub."""
    path = Path(place)
    if not place or not os.path.exists(place):  # noqa: PTH110
        yield from _hub_records(place)
    elif not path.is_dir():
        yield from file_records(path, layouts, text_column)
    elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        yield from _saved_records(path)
    else:
        yield from _folder_records(path, layouts, text_column, exclude)


def _folder_records(
    folder: Path, layouts: Sequence[Sequence[str]], text_column: str | None, exclude: Sequence[str]
) -> Iterator[Record]:
    """The rows of a folder's files. A document that is there twice is given once."""
    files, skipped = corpus_files(folder, exclude)
    readable, strays, seen = [], [], set()
    for file in files:
        if suffix_of(file) not in (SUFFIXES if text_column else TABLE_SUFFIXES):
            skipped[f"{suffix_of(file) or 'suffixless'} files"].append(file)
        else:
            (strays if is_stray(file, layouts) else readable).append(file)
    if strays and readable:  # By themselves they are read, for an error that names the columns.
        skipped["tables with other columns"] = strays
    try:
        if not (readable or strays):
            raise InputError(f"{folder}: there is no file here to read. Check the path.")
        for file in readable or strays:
            records = file_records(file, layouts, text_column)
            if suffix_of(file) in DOCUMENT_SUFFIXES:
                records = _unseen(records, seen, file, skipped)
            yield from records
    finally:
        report_skipped(folder, skipped)


def _unseen(
    records: Iterable[Record], seen: set[bytes], file: Path, skipped: Skipped
) -> Iterator[Record]:
    """A document's pieces, without those in `seen`, to which the others are added."""
    for record in records:
        (text,) = record.fields.values()
        digest = hashlib.sha256(str(text).encode(errors="replace")).digest()
        if digest not in seen or not (isinstance(text, str) and text.strip()):
            seen.add(digest)
            yield record
        elif file not in skipped["duplicates"][-1:]:
            skipped["duplicates"].append(file)


def _saved_records(folder: Path) -> Iterator[Record]:
    split = folder if (folder / "state.json").exists() else folder / "train"
    if not split.exists():
        raise InputError(f"{folder}: there is no split 'train'. Give the folder of a split.")
    for number, row in enumerate(exact_rows(Dataset.load_from_disk(str(split)))):
        yield _record(f"{split}, row {number}", row)


def _on_hub(place: str) -> HubDataset | None:
    return None if suffix_of(Path(place)) in SUFFIXES else HubDataset.named(place)


def _hub_records(place: str) -> Iterator[Record]:
    if not (on_hub := _on_hub(place)):
        hint = ' A text in memory is given as {"text": ...}.' if len(place.split()) > 3 else ""
        raise InputError(f"{place[:200]!r}: there is no such file or folder. Check the path.{hint}")
    for number, row in enumerate(_items(on_hub.stream())):
        yield _record(f"{place}, row {number}", row)


def _record(where: str, row: Any) -> Record:
    return Record(
        where, {column_name(str(name)): field for name, field in _to_builtins(row).items()}
    )


def _to_builtins(value: Any) -> Any:
    """The value with its NumPy arrays, as pandas has them, and its tuples turned into lists."""
    if isinstance(value, Mapping):
        return {name: _to_builtins(field) for name, field in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return (
        [_to_builtins(element) for element in value] if isinstance(value, list | tuple) else value
    )
