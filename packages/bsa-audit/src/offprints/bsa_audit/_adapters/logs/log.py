"""A finished evaluation's scores, whichever tool wrote them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.records import column_name
from offprints.shared.io.records.numbers import parse_number

# Inspect's grades are correct, incorrect, partial and no answer.
_WORDS = {"C": 1.0, "I": 0.0, "P": 0.5, "N": 0.0}
_WORDS_IN_ANY_CASE = {
    **dict.fromkeys(("yes", "pass", "passed", "correct"), 1.0),
    **dict.fromkeys(("no", "fail", "failed", "incorrect"), 0.0),
}
ABSENT: Any = object()


@dataclass(frozen=True)
class Fields:
    """The fields that the user has named. The log's kind gives those that are left out."""

    id: str | None = None
    scores: Sequence[str] = ()
    task: str | None = None


@dataclass(frozen=True)
class Row:
    """One answer to one case.

    Attributes:
        scores: The metrics that its tool gave it. One that it lacks does not apply to this case.
        record: All that the tool wrote about it.
        content: What the case is, whichever model answers it, or a hash of that. It may be empty.
        variant: Which of several ways of scoring this answer it is, as a suffix for the metrics.
        has_failed: There was an error, so it lacks a score for every metric.
    """

    where: str
    task: str
    id: object
    scores: Mapping[str, Any]
    record: Mapping[str, Any]
    content: str = ""
    variant: str = ""
    has_failed: bool = False


@dataclass(frozen=True)
class Scores:
    """One metric of one task. Each array has a place for each row, and repeats share a case.

    Attributes:
        ids: The distinct cases.
        cases: Each row's index in `ids`.
        values: NaN where a row has no score.
        where: Gives a row's place in the file.
    """

    ids: list[str]
    cases: NDArray
    values: NDArray
    where: Callable[[int], str]


@dataclass
class Log:
    """A file's or a folder's scores.

    Attributes:
        scores: By task, and then by metric.
        contents: By task and id, the `content` of a row.
        skipped: The metrics that have no number for each case, such as a corpus's BLEU.
        lower_is_better: Each task and metric of which the tool says so.
    """

    path: Path
    scores: dict[str, dict[str, Scores]] = field(default_factory=dict)
    contents: dict[str, dict[str, str]] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    lower_is_better: set[tuple[str, str]] = field(default_factory=set)


def collect(path: Path, rows: Iterable[Row], fields: Fields) -> Log:
    """Take the chosen fields from each row."""
    log = Log(path)
    groups: dict[tuple[str, str], list[tuple[str, str, dict[str, float | None], bool]]] = (
        defaultdict(list)
    )
    for row in rows:
        case = _label(row, fields.id) if fields.id else _text(row.id, row.where, "its id")
        task = _label(row, fields.task) if fields.task else row.task
        if row.content and not fields.id:
            contents = log.contents.setdefault(task, {})
            contents[case] = min(row.content, contents.get(case, row.content))
        numbers: dict[str, float | None] = {}  # None stands for several values.
        for name, value in _chosen(row, fields.scores).items():
            if isinstance(value, list | dict):
                numbers[name] = None
            else:
                numbers[name] = math.nan if row.has_failed else _number(value, row.where, name)
        groups[task, row.variant].append((row.where, case, numbers, row.has_failed))

    for (task, _), group in groups.items():
        metrics = log.scores.setdefault(task, {})
        for name in dict.fromkeys(name for _, _, numbers, _ in group for name in numbers):
            index: dict[str, int] = {}
            entries = [
                (where, index.setdefault(case, len(index)), numbers.get(name, math.nan))
                for where, case, numbers, has_failed in group
                if has_failed or name in numbers
            ]
            places, cases, values = zip(*entries, strict=True)
            if set(values) == {None}:
                log.skipped.add(name)
                continue
            metrics[name] = Scores(
                list(index), np.array(cases), np.array(values, dtype=float), places.__getitem__
            )
    return log


def look_up(record: Any, name: str) -> Any:
    """The field `a.b` of a record, or `ABSENT`. A key may have dots, and a list takes an index."""
    if isinstance(record, list):
        record = {str(index): value for index, value in enumerate(record)}
    if not isinstance(record, Mapping):
        return ABSENT
    if name in record:
        return record[name]
    name = column_name(name)
    for key, value in record.items():
        if (key := column_name(key)) == name:
            return value
        if name.startswith(f"{key}."):
            found = look_up(value, name[len(key) + 1 :])
            if found is not ABSENT:
                return found
    return ABSENT


def is_named(metric: str, name: str) -> bool:
    """Whether a name selects a metric: `acc` does `acc` and `acc,strict`, but not `acc_norm`."""
    metric, name = column_name(metric), column_name(name)
    return metric == name or metric.startswith((f"{name},", f"{name}."))


def _chosen(row: Row, names: Sequence[str]) -> dict[str, Any]:
    own = {metric + row.variant: value for metric, value in row.scores.items()}
    if not names:
        return own
    chosen = {}
    for name in names:
        if matches := {metric: value for metric, value in own.items() if is_named(metric, name)}:
            chosen |= matches
        elif (value := look_up(row.record, name)) is not ABSENT:
            chosen[name + row.variant] = value
    return chosen


def is_grade(value: object) -> bool:
    """Whether a score is a word, such as C or pass."""
    return isinstance(value, str) and (value in _WORDS or value.lower() in _WORDS_IN_ANY_CASE)


def _number(value: Any, where: str, name: str) -> float:
    if isinstance(value, str):
        value = _WORDS.get(value, _WORDS_IN_ANY_CASE.get(value.lower(), value))
    return parse_number(value, ".", 0, lambda _: f"{where}: {name}")


def _label(row: Row, name: str) -> str:
    return _text(look_up(row.record, name), row.where, f"the field {name!r}")


def _text(value: Any, where: str, what: str) -> str:
    if value is ABSENT or value is None or value == "":
        raise InputError(f"{where}: {what} is missing. Add it, or name another field.")
    is_nested = isinstance(value, dict | list)
    text = json.dumps(value, sort_keys=True, default=str) if is_nested else str(value)
    return text.encode(errors="backslashreplace").decode()  # JSON can hold half of a character.
