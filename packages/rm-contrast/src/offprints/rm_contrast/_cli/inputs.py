"""Read a user's files of comparisons and attributes."""

from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_records

from .._adapters.comparisons import Comparison, as_comparison
from .._method.attributes import Attribute

_YES, _NO = ("true", "yes", "1"), ("false", "no", "0", "")


def read_comparisons(path: Path) -> list[Comparison]:
    """The rows of a file of preferences."""
    records = read_records(path, required=("chosen", "rejected"))
    return [as_comparison(record.fields, record.where) for record in records]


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
