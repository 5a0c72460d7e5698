"""One column of a user's file, which may also be a plain list of lines."""

from pathlib import Path

from ..errors import InputError
from ._read import Record, read_records
from ._table import column_name
from ._text import read_text


def read_column(path: Path, name: str) -> list[Record]:
    """The rows of a file with the column `name`, or the lines of a .txt as such rows.

    Lines lose their outer spaces. Blank ones are skipped, as is any that only names the column.
    """
    if path.suffix.lower() != ".txt":
        return read_records(path, required=[name])
    # Joined files bring a byte order mark and a header each.
    lines = (line.strip().lstrip("\ufeff").strip() for line in read_text(path).split("\n"))
    records = [
        Record(f"{path}, line {number}", {name: line})
        for number, line in enumerate(lines, 1)
        if line and column_name(line) != name
    ]
    if not records:
        raise InputError(f"{path}: there are no {name}s. Write one a line.")
    return records
