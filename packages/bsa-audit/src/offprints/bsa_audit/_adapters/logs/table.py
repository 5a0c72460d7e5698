"""Any other table or JSON Lines file, with a row for each answer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, column_name

from .log import ABSENT, Fields, Log, Row, Scores, collect, is_grade, look_up

ID_NAMES = ("id", "doc_id", "sample_id", "question_id", "task_id", "prompt_id", "prompt")
SCORE_NAMES = ("score", "correct", "passed", "success", "acc")
_QUESTION_NAMES = ("question", "prompt")


def read_table(
    path: Path, first: Record, records: Iterable[Record], fields: Fields, *, paired: bool
) -> Log:
    """Read `records`, or if the fields are plain columns, the file in bulk."""
    question = _question_field(first) if paired and not fields.id else None
    fields = _with_defaults(fields, first, paired=paired)
    names = [column_name(name) for name in (fields.id, fields.task, *fields.scores) if name]
    for name in names:
        if look_up(first.fields, name) is ABSENT:
            raise InputError(f"{first.where}: there is no field {name!r}, only {_listed(first)}.")
    if all(name in first.fields and _is_plain(first.fields[name]) for name in names):
        return _read_in_bulk(path, fields, names, question)
    rows = _rows(records, fields, question)
    return collect(path, rows, replace(fields, id=None) if question else fields)


def _question_field(first: Record) -> str | None:
    """The field that shows whether an id means the same in both logs."""
    return next((name for name in _QUESTION_NAMES if isinstance(first.fields.get(name), str)), None)


def _with_defaults(fields: Fields, first: Record, *, paired: bool) -> Fields:
    case = fields.id or next((name for name in ID_NAMES if name in first.fields), None)
    scores = fields.scores or [name for name in SCORE_NAMES if name in first.fields]
    if paired and not case:
        raise InputError(
            f"{first.where}: no field is a case's id. Give one of {_listed(first)} as --id, or "
            "give --unpaired."
        )
    if not scores:
        raise InputError(
            f"{first.where}: no field is a score. Give one of {_listed(first)} as --score."
        )
    return replace(fields, id=case, scores=scores)


def _is_plain(value: object) -> bool:
    return not (value in (None, "") or isinstance(value, list | dict) or is_grade(value))


def _listed(record: Record) -> str:
    return f"{', '.join(_field_names(record.fields)):.300}"


def _field_names(fields: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _field_names(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def _rows(records: Iterable[Record], fields: Fields, question: str | None) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        found = {name: look_up(record.fields, name) for name in fields.scores}
        scores = {name: None if value is ABSENT else value for name, value in found.items()}
        case = look_up(record.fields, fields.id) if fields.id else number
        content = _content(record.fields.get(question)) if question else ""
        yield Row(record.where, "", case, scores, record.fields, content)


def _content(question: object) -> str:
    return "".join(str(question or "").split())


def _read_in_bulk(path: Path, fields: Fields, names: list[str], question: str | None) -> Log:
    from offprints.shared.io.records.columns import read_columns  # PyArrow is slow to import.

    columns = read_columns(path, required=names, keep=[*names, *filter(None, [question])])

    def labels(name: str) -> tuple[Any, list[str]]:
        codes, texts = columns.categories(column_name(name))
        if "" in texts:
            where = columns.where(int(np.argmax(codes == texts.index(""))))
            raise InputError(f"{where}: {name} is empty. Fill it in, or name another field.")
        return codes[:, 0], texts

    count = len(columns)
    cases, ids = labels(fields.id) if fields.id else (np.arange(count), [*map(str, range(count))])
    tasks, task_names = labels(fields.task) if fields.task else (np.zeros(count, int), [""])
    values = {name: columns.numbers(column_name(name)) for name in fields.scores}
    log = Log(path)
    if question:
        asked, texts = columns.categories(question)
        contents = list(map(_content, texts))
        for task, case, text in zip(tasks.tolist(), cases.tolist(), asked[:, 0], strict=True):
            if content := contents[text]:
                known = log.contents.setdefault(task_names[task], {})
                known[ids[case]] = min(content, known.get(ids[case], content))
    rows_by_task = np.split(tasks.argsort(kind="stable"), np.bincount(tasks).cumsum()[:-1])
    for task, rows in zip(task_names, rows_by_task, strict=True):
        used, codes = np.unique(cases[rows], return_inverse=True)
        own_ids = ids if len(used) == len(ids) else [ids[case] for case in used]
        log.scores[task] = {
            name: Scores(
                own_ids, codes, column[rows], lambda at, rows=rows: columns.where(rows[at])
            )
            for name, column in values.items()
        }
    return log
