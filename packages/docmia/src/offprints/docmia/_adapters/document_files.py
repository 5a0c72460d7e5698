"""Documents from a user's file, with a question in each row."""

import json
import os
from collections import defaultdict
from os import PathLike
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, read_records

from .documents import Document, Question

_LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
    **dict.fromkeys(("", "none", "null"), None),
}


def read_documents(
    path: str | PathLike[str],
    *,
    images: str | PathLike[str] | None = None,
    member: bool | None = None,
) -> list[Document]:
    """Read JSON Lines, a table, or DocVQA's annotation file. Rows with one image are one document.

    The columns are `image`, `question`, and `answer` or `answers`; `member` and `prediction` are
    optional.

    Args:
        path: The file.
        images: The folder that the image paths start from. By default the file's own.
        member: The label of all its documents.
    """
    folder = Path(path).parent if images is None else Path(images)
    pages: dict[Path, list[Record]] = defaultdict(list)
    for record in read_records(Path(path), required=["image", "question"]):
        pages[_locate(record, folder)].append(record)
    return [
        Document(_name(rows[0]), image, _questions(rows), _label(rows, member))
        for image, rows in pages.items()
    ]


def _name(record: Record) -> str:
    name = record.fields["image"]
    if not (isinstance(name, str) and name.strip()):
        raise InputError(f"{record.where}: the image is {name!r:.40}. Give its path.")
    return name.strip().replace("\\", "/")


def _locate(record: Record, folder: Path) -> Path:
    image = folder / _name(record)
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


def _label(rows: list[Record], member: bool | None) -> bool | None:
    for row in rows:
        found = row.fields.get("member")
        if (word := str(found).strip().lower()) not in _LABELS:
            raise InputError(f"{row.where}: member is {found!r:.40}. Give true or false.")
        if (label := _LABELS[word]) is not None and member not in (None, label):
            raise InputError(
                f"{row.where}: {_name(row)} is marked both as a member and as none. Choose one."
            )
        member = member if label is None else label
    return member
