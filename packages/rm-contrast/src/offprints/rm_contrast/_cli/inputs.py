"""Read a user's files of comparisons and attributes."""

from collections.abc import Mapping
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import pair_layouts
from offprints.shared.io.records import iter_records, read_records

from .._adapters.comparisons import Comparison, read_rows
from .._method.attributes import Attribute

_YES, _NO = ("true", "yes", "1"), ("false", "no", "0", "")


def read_comparisons(path: Path, columns: Mapping[str, str] | None = None) -> list[Comparison]:
    """The rows of a file of preferences."""
    records = iter_records(path, layouts=pair_layouts(columns))
    placed = [(record.where, record.fields) for record in records]
    return read_rows(placed, columns, is_arrow=path.suffix.lower() == ".parquet")


def read_attributes(path: Path) -> list[Attribute]:
    """A file with the column `name`, and any of `description`, `less`, `more`, `may_decline`."""
    attributes = []
    for record in read_records(path, required=("name",)):
        name, description, less, more, declines = (
            str(record.fields.get(column) or "").strip()
            for column in ("name", "description", "less", "more", "may_decline")
        )
        if not name:
            raise InputError(f"{record.where}: the name is empty. Fill it in, or remove the row.")
        if declines.lower() not in _YES + _NO:
            raise InputError(f"{record.where}: may_decline is {declines!r:.40}. Use true or false.")
        attributes.append(Attribute(name, description, less, more, declines.lower() in _YES))
    return attributes
