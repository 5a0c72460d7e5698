"""Name the rows that cannot be trained on, before they turn into a NaN or a silent zero."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from datasets import Dataset, IterableDataset

from ..errors import InputError

logger = logging.getLogger(__name__)

Row = Mapping[str, Any]
Check = Callable[[Row], str | None]

ORIGIN = "_origin"  # The column that says where a row came from, such as "pairs.csv, line 3".
TOKEN_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
_SIDES = ("chosen", "rejected")
_TEXTS = ("prompt", *_SIDES)
_PROMPT_LOOKALIKES = ("question", "instruction", "input", "query")
_SHORTEST_PROMPT = 5  # In characters. Two answers can begin with "The " by chance.
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_columns(row: Row, where: str) -> None:
    """Refuse a data set whose first row shows that a column is missing."""
    names = [name for name in row if name != ORIGIN]
    misnamed = isinstance(row.get("chosen"), str) and set(_PROMPT_LOOKALIKES) & set(names)
    wanted = _TEXTS if misnamed else _SIDES
    if missing := [name for name in wanted if name not in names]:
        raise InputError(
            f"{where}: there is no column {missing[0]!r}, only {', '.join(map(repr, names))}. "
            "Name the columns prompt, chosen and rejected."
        )


def repeats_prompt(row: Row) -> bool:
    """Whether the answers are whole conversations, beside which a text prompt is only a label."""
    chosen, rejected = (row.get(side) for side in _SIDES)
    is_chat = isinstance(chosen, list) and isinstance(rejected, list) and len(chosen) > 1
    return isinstance(row.get("prompt"), str) and is_chat and chosen[:1] == rejected[:1]


def text_problem(row: Row) -> str | None:
    """What is wrong with a row of text or of messages, if anything."""
    names = _TEXTS if "prompt" in row and not repeats_prompt(row) else _SIDES
    for name in names:
        if problem := _value_problem(row.get(name), is_answer=name != "prompt"):
            return f"{name!r} {problem}"
    if len({isinstance(row[name], str) for name in names}) > 1:
        return "text and lists of messages are mixed"
    if "prompt" not in row and _opening(row["chosen"]) != _opening(row["rejected"]):
        return "there is no 'prompt', and 'chosen' and 'rejected' do not begin with a shared one"
    return None


def _opening(answer: Any) -> object:
    return answer.lstrip()[:_SHORTEST_PROMPT] if isinstance(answer, str) else answer[0]


def _value_problem(value: object, *, is_answer: bool) -> str | None:
    if value is None:
        return "is missing"
    if isinstance(value, str):
        return _encoding_problem(value) if value.strip() else "is empty"
    if not isinstance(value, list):
        return f"is {value!r:.40}, not text or a list of messages"
    if not value:
        return "is empty"
    for message in value:
        fields = message if isinstance(message, dict) else {}
        content, has_calls = fields.get("content"), bool(fields.get("tool_calls"))
        has_role = isinstance(role := fields.get("role"), str) and role.isprintable() and role
        if not has_role or not (isinstance(content, str | list) or has_calls):
            return f"holds {message!r:.40}, not a message with a 'role' and a text as 'content'"
        if isinstance(content, str) and (problem := _encoding_problem(content)):
            return problem
    said = content.strip() if isinstance(content, str) else content
    return "is empty" if is_answer and not said and not has_calls else None


def _encoding_problem(text: str) -> str | None:
    return "holds half of a Unicode character" if _SURROGATE.search(text) else None


def token_problem(row: Row, *, max_length: int | None) -> str | None:
    """What is wrong with a tokenised row, if its sequences keep their first `max_length` tokens."""
    for side in _SIDES:
        if not row[f"{side}_ids"]:
            return f"{side!r} has no tokens after the prompt"
    length = len(row["prompt_ids"])
    if max_length is not None and length >= max_length:
        return (
            f"the prompt's {length} tokens fill `max_length` ({max_length}), which leaves no room "
            "for the answers"
        )
    return None


class RowFilter:
    """Applies checks to a data set in turn, naming rows as they were numbered before any was lost.

    Args:
        name: What to call the data set, where its rows do not say where they came from.
        drop: Leave bad rows out with a warning, instead of raising.
    """

    def __init__(self, name: str, *, drop: bool) -> None:
        self._name, self._drop = name, drop
        self._numbers: list[int] | None = None

    def apply(self, dataset: Dataset | IterableDataset, check: Check) -> Dataset | IterableDataset:
        """Check a data set now, or a stream as its rows arrive."""
        if isinstance(dataset, IterableDataset):
            return dataset.filter(
                lambda row, index: bool(self.passing([row], check, start=index)), with_indices=True
            )
        kept = self.passing(dataset, check)
        if not kept:
            raise InputError(f"{self._name}: no row is left to train on.")
        self._numbers = [self._numbers[index] for index in kept] if self._numbers else kept
        return dataset if len(kept) == len(dataset) else dataset.select(kept)

    def passing(self, rows: Iterable[Any], check: Check, *, start: int = 0) -> list[int]:
        """The indices of the rows that pass."""
        kept, faults = [], []
        for index, row in enumerate(rows, start):
            if (problem := check(row)) is None:
                kept.append(index)
                continue
            number = self._numbers[index] if self._numbers else index
            faults.append(f"{row.get(ORIGIN) or f'{self._name}, row {number}'}: {problem}")
        if faults and not self._drop:
            others = f" Bad rows after it: {len(faults) - 1}." if len(faults) > 1 else ""
            raise InputError(
                f"{faults[0]}.{others} Correct that, or leave such rows out with `drop_bad_rows`."
            )
        if faults:
            logger.warning("Bad rows left out: %d. The first is %s.", len(faults), faults[0])
        return kept
