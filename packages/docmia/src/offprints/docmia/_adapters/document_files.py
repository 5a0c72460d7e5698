"""Documents from a user's file or data set, with a question in each row."""

import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, cast

from offprints.shared.errors import InputError
from offprints.shared.io.image_sets import ImageSet, open_images
from offprints.shared.io.records import Record, read_records
from offprints.shared.io.records.rows import is_parquet
from offprints.shared.validate import check_int

from .documents import Document, Question

_LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "member"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "non-member"), False),
    **dict.fromkeys(("", "none", "null"), None),
}


_Page = tuple[str, Path | bytes, Record]  # A row's name for its image, that image, and the row.


def read_documents(
    path: Any,
    *,
    images: str | PathLike[str] | None = None,
    member: bool | None = None,
    limit: int | None = None,
) -> list[Document]:
    """Read a table with a question in each row. Rows with one image are one document.

    The columns are `image`, `question`, and `answer` or `answers`; `member` and `prediction` are
    optional.

    Args:
        path: JSON Lines, CSV or DocVQA's annotation file, whose images are paths; or a Parquet
            file, a folder of them or a Hugging Face `Dataset`, which may hold the images too.
        images: The folder that the image paths start from. By default the file's own.
        member: The label of all its documents.
        limit: Keep only the first so many documents.
    """
    most = math.inf if limit is None else check_int("limit", limit)
    root = None if images is None else Path(images)
    if isinstance(path, str | PathLike) and not (Path(path).is_dir() or is_parquet(Path(path))):
        rows = _rows_with_paths(Path(path), root or Path(path).parent)
    else:
        rows = _rows_with_images(open_images(path, root=root))
    names: dict[Path | bytes, str] = {}
    pages: dict[Path | bytes, list[Record]] = defaultdict(list)
    for name, image, row in rows:
        if image in pages or len(pages) < most:
            names.setdefault(image, name)
            pages[image].append(row)
    return [
        Document(names[image], image, _questions(rows), _label(names[image], rows, member))
        for image, rows in pages.items()
    ]


def _rows_with_paths(path: Path, folder: Path) -> Iterator[_Page]:
    for row in read_records(path, required=["image", "question"]):
        yield _name(row), _locate(folder / _name(row), row), row


def _rows_with_images(table: ImageSet) -> Iterator[_Page]:
    for name, row, image in zip(table.names, table.rows, table, strict=True):
        if "question" not in row.fields:
            raise InputError(f"{row.where}: there is no column 'question'. Add it.")
        if isinstance(image.source, bytes):
            # Two data sets both have a first row, so the name needs more than that.
            yield f"{name} ({zlib.crc32(image.source):08x})", image.source, row
        else:
            yield str(image.source), _locate(cast(Path, image.source), row), row


def _name(record: Record) -> str:
    name = record.fields["image"]
    if not (isinstance(name, str) and name.strip()):
        raise InputError(f"{record.where}: the image is {name!r:.40}. Give its path.")
    return name.strip().replace("\\", "/")


def _locate(image: Path, record: Record) -> Path:
    if not os.path.isfile(image):  # noqa: PTH113, as Path.is_file raises for a long name.
        raise InputError(
            f"{record.where}: there is no image {image}. Correct the path, or give the folder "
            "that it starts from as --images."
        )
    return image.resolve()


def _questions(rows: list[Record]) -> list[Question]:
    questions = []
    for row in rows:
        text, prediction = row.fields["question"], _text(row, row.fields.get("prediction"))
        answers = _answers(row)
        try:
            questions.append(Question(text, answers, prediction))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from error
    return list(dict.fromkeys(questions))


def _answers(row: Record) -> list[Any]:
    given = (row.fields.get(name) for name in ("answers", "answer"))
    found = listed = next((value for value in given if value not in (None, "", [])), None)
    # In the column answer, "[redacted]" is a text.
    opening = "[" if row.fields.get("answers") else '["'
    if isinstance(listed, str) and listed.lstrip().startswith(opening):
        try:
            found = json.loads(listed)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f'{row.where}: the answers are {listed:.40}. Write a list as ["one", "two"].'
            ) from error
    answers = found if isinstance(found, list) else [found]
    return [_text(row, answer) for answer in answers if answer is not None]


def _text(row: Record, value: Any) -> Any:
    if isinstance(value, float):  # 12.50 has become 12.5, which the model was never taught.
        raise InputError(f"{row.where}: {value} is a number. Put it in quotes, as it was written.")
    return str(value) if type(value) is int else value


def _label(name: str, rows: list[Record], member: bool | None) -> bool | None:
    for row in rows:
        found = row.fields.get("member")
        if (word := str(found).strip().lower()) not in _LABELS:
            raise InputError(f"{row.where}: member is {found!r:.40}. Give true or false.")
        if (label := _LABELS[word]) is not None and member not in (None, label):
            raise InputError(
                f"{row.where}: {name} is marked both as a member and as none. Choose one."
            )
        member = member if label is None else label
    return member
