"""Which files are read, and the rows of one. A text file is a document, or several if long."""

import io
from collections.abc import Iterator
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import RowError, without_padding
from offprints.shared.io.records import Record, iter_records
from offprints.shared.io.records.record import Layouts
from offprints.shared.io.text import TextReader, open_text

from .documents import READERS

TEXT_SUFFIXES = (
    *(".txt", ".txt.gz", ".md", ".markdown", ".qmd", ".rmd"),
    *(".rst", ".adoc", ".asciidoc", ".org", ".tex"),
)
DOCUMENT_SUFFIXES = (*TEXT_SUFFIXES, *READERS)
TABLE_SUFFIXES = (
    *(".jsonl", ".ndjson", ".jsonl.gz", ".json.gz", ".json"),
    *(".csv", ".tsv", ".tab", ".parquet"),
)
SUFFIXES = DOCUMENT_SUFFIXES + TABLE_SUFFIXES
_SETTINGS_SUFFIXES = (".json", ".csv", ".tsv", ".tab")  # Not only data sets have these.
PIECE_CHARACTERS = 2**17  # A tokenizer needs a hundred times the memory of the text it is given.


def suffix_of(path: Path) -> str:
    """A file's suffix in lower case, with the one before it if it is compressed."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()


def file_records(path: Path, layouts: Layouts, text_column: str | None) -> Iterator[Record]:
    """Stream the rows of a file. The other arguments are those of `source_records`."""
    if suffix_of(path) not in SUFFIXES:
        raise InputError(
            f"{path}: this kind of file is not read. Use text, Markdown, HTML, PDF, JSON Lines, "
            "CSV or Parquet."
        )
    if text_column and (read := READERS.get(suffix_of(path))):
        try:
            pieces = _split_text(TextReader(io.StringIO(read(path).replace("\0", "")), str(path)))
        except RowError as problem:
            pieces = [(1, problem)]  # `Reader` raises it, or drops the row.
        yield from (Record(str(path), {text_column: text}) for _, text in pieces)
    elif text_column and suffix_of(path) in TEXT_SUFFIXES:
        with open_text(path) as file:
            for line, text in _split_text(file):
                yield Record(f"{path}, line {line}", {text_column: text})
    elif suffix_of(path) == ".parquet":
        for record in iter_records(path, layouts=layouts):
            fields = {name: without_padding(value) for name, value in record.fields.items()}
            yield Record(record.where, fields)
    else:
        yield from iter_records(path, layouts=layouts)


def is_stray(path: Path, layouts: Layouts) -> bool:
    """Whether a JSON or CSV file is no data set, as a site's settings are: it lacks the columns."""
    if suffix_of(path) not in _SETTINGS_SUFFIXES:
        return False
    try:
        found = set(next(iter(iter_records(path, layouts=layouts))).fields)
    except (InputError, StopIteration):
        # A damaged data set still names its columns, and reading it will say what is wrong.
        with path.open("rb") as file:
            start = file.read(2**12).lower()
        quote = '"' if suffix_of(path) == ".json" else ""
        start = start if quote else start.partition(b"\n")[0]
        found = {n for names in layouts for n in names if f"{quote}{n}{quote}".encode() in start}
    return not any(found >= set(names) for names in layouts)


def _split_text(file: TextReader) -> Iterator[tuple[int, str]]:
    """Each piece of a text, after its first line's number. Cuts are at blank lines if possible."""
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
