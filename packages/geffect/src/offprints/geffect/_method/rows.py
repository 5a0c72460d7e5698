"""Questions with answers, or plain texts: from Python, a file or the Hub. No torch is imported."""

import json
import os
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from offprints.shared.errors import InputError, require_extra
from offprints.shared.io.hub import HubDataset
from offprints.shared.io.records import iter_records
from offprints.shared.io.text import content_suffix, read_text

from .._math.objective import OBJECTIVES

T = TypeVar("T")

_HEADER_LINES = 50  # A table may have title rows above its header.


@dataclass(frozen=True)
class Row:
    """A question and its answer, with TOFU's optional columns, or a text as `answer` alone.

    Attributes:
        where: For messages.
        tokens: Of a passage of a text: those that are only read, and those that are scored.
    """

    question: str
    answer: str
    paraphrased_question: str | None = None
    paraphrased_answer: str | None = None
    perturbed_answer: tuple[str, ...] = ()
    where: str = field(default="", compare=False)
    tokens: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    @property
    def label(self) -> str:
        """The question, or a text's opening."""
        return self.question or self.answer[:80]


# A file, a Hub name, or rows with `question` and `answer`, or `text`: dicts, a `Dataset`.
Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Row]


def read_rows(source: Rows, name: str) -> list[Row]:
    """Check the rows that were given as the argument `name`."""
    if isinstance(source, str | os.PathLike):
        place = os.fspath(source)
        if on_hub := HubDataset.named(place):
            require_extra("datasets", package="geffect", extra="hub")
            return read_rows(on_hub.stream(), place)
        if Path(place).is_dir():
            raise InputError(f"{place} is a folder. Give one file: a table, or a .txt or .md text.")
        if (suffix := content_suffix(Path(place))) in (".txt", ".md"):
            text = read_text(Path(place))
            if suffix == ".md" or not _is_table(text):
                return [_row({"text": text}, place)]
        records = iter_records(place, layouts=[("question", "answer"), ("text",)])
        source = [_row(r.fields, r.where) for r in records if not _is_blank_text(r.fields)]
    frame: Any = source
    given = frame.to_dict("records") if hasattr(source, "iloc") else source
    rows = [
        _row(row, f"`{name}`, row {index}")
        for index, row in enumerate(given)
        if not _is_blank_text(row)
    ]
    if not rows:
        raise InputError(f"`{name}` has no rows. Give at least one question and its answer.")
    return rows


def read_both(forget: Rows, retain: Rows) -> tuple[list[Row], list[Row]]:
    """The rows to forget and those to keep. A row that is in both is refused."""
    forgotten, kept = read_rows(forget, "forget"), read_rows(retain, "retain")
    forget_locations = {(row.question, row.answer): row.where for row in forgotten}
    for row in kept:  # A passage's text has been checked whole.
        if not row.tokens and (place := forget_locations.get((row.question, row.answer))):
            raise InputError(f"{row.where}: this is also to be forgotten ({place}). Keep one.")
    return forgotten, kept


def read_sets(
    forget: Rows, retain: Rows, others: Mapping[str, Rows], *, needs_wrong: bool
) -> dict[str, list[Row]]:
    """Each set's rows. An optional column must be filled in all the rows of a set, or in none."""
    sets = dict(zip(("forget", "retain"), read_both(forget, retain), strict=True))
    for name, rows in others.items():
        if name in sets:
            raise InputError(f"Two sets are named {name!r}. Rename one.")
        sets[name] = read_rows(rows, name)
    for rows in sets.values():
        for column in ("paraphrased_question", "paraphrased_answer", "perturbed_answer"):
            lacking = [row for row in rows if not getattr(row, column)]
            if 0 < len(lacking) < len(rows):
                raise InputError(
                    f"{lacking[0].where}: the {column} is missing, though other rows have one. "
                    "Fill it in, or drop the column."
                )
    if needs_wrong and not (first := sets["forget"][0]).perturbed_answer:
        raise InputError(
            f"{first.where}: forget quality needs wrong answers. Add perturbed_answer."
        )
    return sets


def usable_objectives(forget: Sequence[Row]) -> list[str]:
    """All the objectives, without po if there is a text, which has no question to refuse."""
    return [name for name in OBJECTIVES if name != "po" or all(row.question for row in forget)]


def subsample(items: Sequence[T], most: int | None, seed: int) -> list[T]:
    """A random sample of at most `most` items, in their original order. None keeps all."""
    if most is None or most >= len(items):
        return list(items)
    return [items[index] for index in sorted(random.Random(seed).sample(range(len(items)), most))]


def _is_table(text: str) -> bool:
    """Whether one of the first lines is a header with the columns `question` and `answer`."""
    lines = text.lstrip().split("\n", _HEADER_LINES)[:_HEADER_LINES]
    return any(
        {"question", "answer"} <= {cell.strip('" ') for cell in re.split("[,;|\t]", line.lower())}
        for line in lines
    )


def _is_text(fields: Any) -> bool:
    return isinstance(fields, Mapping) and fields.keys() & {"text", "question", "answer"} == {
        "text"
    }


def _is_blank_text(fields: Any) -> bool:
    """Corpora such as WikiText have blank rows between their paragraphs."""
    return _is_text(fields) and isinstance(fields["text"], str) and not fields["text"].strip()


def _row(fields: Any, where: str) -> Row:
    if isinstance(fields, Row):
        return fields
    if not isinstance(fields, Mapping):
        raise InputError(f"{where}: found {fields!r:.40}. Give a dict with question and answer.")

    def text(column: str) -> str | None:
        return _text(fields.get(column), f"{where}: the {column}")

    if _is_text(fields):
        if (whole := text("text")) is None:
            raise InputError(f"{where}: the text is missing. Fill it in, or drop the row.")
        return Row("", whole, where=where)
    question, answer = text("question"), text("answer")
    if question is None or answer is None:
        column = "question" if question is None else "answer"
        if column not in fields:
            raise InputError(
                f"{where}: the {column} is missing, as the columns are {list(fields)!r:.100}. "
                "Name them question and answer, or text."
            )
        raise InputError(f"{where}: the {column} is missing or blank. Fill it in, or drop the row.")
    if fields.get("choices") is not None and re.fullmatch(r"\d\d?|[A-Z]", answer):
        raise InputError(
            f"{where}: the answer {answer!r} seems to point to one of the choices. Write out "
            "that choice as the answer, and drop the column choices."
        )
    paraphrases = text("paraphrased_question"), text("paraphrased_answer")
    return Row(
        question, answer, *paraphrases, _wrong_answers(fields.get("perturbed_answer"), where), where
    )


def _text(value: Any, what: str) -> str | None:
    if value is None or (isinstance(value, float) and value != value):  # Pandas' empty cell.
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{what} is {value!r:.40}. Give text.")
    return str(value).strip() or None


def _wrong_answers(value: Any, where: str) -> tuple[str, ...]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            raise InputError(
                f'{where}: cannot read perturbed_answer. Write a JSON list, like ["a", "b"].'
            ) from None
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    answers = (
        _text(item, f"{where}: a perturbed_answer") for item in (value if is_list else [value])
    )
    return tuple(filter(None, answers))
