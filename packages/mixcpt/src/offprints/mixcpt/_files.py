"""The rows of one file. A file too large to read whole is read a piece at a time."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.records import Record, column_name, read_records
from offprints.shared.io.text import read_text

SUFFIXES = {
    **dict.fromkeys((".txt", ".md", ".markdown", ".rst", ".txt.gz"), "prose"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonl.gz", ".json.gz"), "lines"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    ".parquet": "parquet",
}
WHOLE_BYTES = 2**24  # Up to this size a file is read whole, which can tell its encoding.
PIECE_CHARACTERS = 2**17  # A tokenizer needs a hundred times the memory of the text it is given.


def suffix_of(path: Path) -> str:
    """A file's suffix in lower case, with the one before it if it is compressed."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()


def file_records(
    path: Path, layouts: Sequence[Sequence[str]], prose: str | None
) -> Iterator[Record]:
    """Each row of a file. The arguments are those of `records`."""
    kind = SUFFIXES.get(suffix_of(path))
    if kind is None:
        raise InputError(f"{path}: this kind of file is not read. Use {', '.join(SUFFIXES)}.")
    is_streamed = path.suffix.lower() == ".gz" or path.stat().st_size > WHOLE_BYTES
    if kind == "prose" and prose:
        with _opened(path) if is_streamed else io.StringIO(read_text(path)) as file:
            for line, text in _pieces(file):
                yield Record(f"{path}, line {line}", {prose: text})
    elif kind == "lines" and is_streamed:
        yield from _json_lines(path)
    elif kind == "parquet" and is_streamed:
        yield from _parquet_rows(path)
    else:
        required = () if kind == "parquet" else _layout_of(path, layouts)
        yield from read_records(path, required=required)


def _layout_of(path: Path, layouts: Sequence[Sequence[str]]) -> Sequence[str]:
    """The columns that tell a table's header from its titles, or a lone row from a list of them."""
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")  # Any UTF.
    lines = start.lower().strip().splitlines()
    if not lines:
        return layouts[0]
    is_json = SUFFIXES[suffix_of(path)] in ("lines", "json")
    if is_json and (len(lines) != 1 or b"[" in lines[0][:4]):
        return ()
    for line in lines[:50]:
        words = re.findall(r'"(\w+)"\s*:' if is_json else r"\w+", line.decode("ascii", "replace"))
        if fitting := [layout for layout in layouts if set(layout) <= set(words)]:
            return fitting[0]
    return ()


@contextmanager
def _opened(path: Path) -> Generator[IO[str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: a large or compressed file must be UTF-8. Convert it."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this is no whole gzip file. Fetch or write it again.") from error


def _pieces(file: IO[str]) -> Iterator[tuple[int, str]]:
    """A text and its first line. A very long one comes in pieces, cut at blank lines if any."""
    start, lines, size = 1, [], 0
    while line := file.readline(PIECE_CHARACTERS):
        lines.append(line)
        size += len(line)
        if size >= PIECE_CHARACTERS * (1 if line.isspace() else 2):
            text = "".join(lines)
            yield start, text.strip("\n")
            start, lines, size = start + text.count("\n"), [], 0
    if lines or start == 1:
        yield start, "".join(lines).strip("\n")


def _json_lines(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            where = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", "it is too long or too deep")
                raise InputError(
                    f"{where}: this is not valid JSON ({problem}). Write one object a line."
                ) from error
            if not isinstance(row, dict):
                raise InputError(f"{where}: found {row!r:.40}. Write one object a line.")
            yield Record(where, {column_name(name): value for name, value in row.items()})


def _parquet_rows(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                fields = {column_name(name): value for name, value in row.items()}
                yield Record(f"{path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise InputError(
            f"{path}: this cannot be read as Parquet ({first_line(error)})."
        ) from error
