"""The commands' files: a user's comparisons, attributes and functions, and the output folder."""

from pathlib import Path

from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.io.records import read_records

from ._attributes import Attribute
from ._comparisons import Comparison, as_comparison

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


def claim_folder(out: Path | None, kind: Format, *, model: str | None = None) -> None:
    """Refuse an `--out` in which we would replace anything but our own result for this model."""
    check_out(out)
    if out is None:
        return
    result, page = outputs(out, kind)
    if result.exists():
        earlier = kind.read(result)
        if model is not None and earlier["model"] != model:
            raise InputError(f"{out} holds the result of {earlier['model']}. Choose another --out.")
    elif page.exists():
        raise InputError(f"{page} would be overwritten. Choose another --out.")


def outputs(out: Path, kind: Format) -> tuple[Path, Path]:
    """Where a command puts its result and its report."""
    stem = kind.name.rpartition("/")[2]
    return out / f"{stem}.json", out / f"{stem}.html"
