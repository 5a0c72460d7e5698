"""Comparisons, from triples, preference pairs in any of the usual shapes, or a data frame."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import (
    TEMPLATE_COLUMNS,
    Row,
    RowError,
    as_pair,
    messages_of,
    pair_layouts,
    renamed,
    shared_length,
    without_padding,
)

# A text, or the turns of a conversation before the response.
Prompt = str | list[dict[str, Any]]
Comparison = tuple[Prompt, str, str]

_LAST_TURN = "\n\nAssistant:"  # As in HH-RLHF, which has no column for the prompt.


def prompt_text(prompt: Prompt) -> str:
    """A prompt as one text."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return prompt[0]["content"]
    return "\n".join(f"{turn['role']}: {_turn_text(turn)}" for turn in prompt)


def as_comparisons(
    rows: Iterable[Any], columns: Mapping[str, str] | None = None
) -> list[Comparison]:
    """Check triples, the rows of a preference data set, or those of a data frame."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise InputError(f"`comparisons` is {rows!r:.40}. Give a list of (prompt, text, text).")
    frame: Any = rows
    is_frame = hasattr(rows, "iterrows")
    found = frame.to_dict("records") if is_frame else rows
    placed = [(f"Comparison {index}", row) for index, row in enumerate(found)]
    if not placed:
        raise InputError("There are no comparisons. Give at least one (prompt, text, text).")
    return read_rows(placed, columns, is_arrow=is_frame or hasattr(rows, "features"))


def read_rows(
    placed: Sequence[tuple[str, Any]], columns: Mapping[str, str] | None, *, is_arrow: bool
) -> list[Comparison]:
    """The comparison in each (location, row). `is_arrow` drops the nulls that Arrow adds."""
    pair_layouts(columns)
    tables = [row for _, row in placed if isinstance(row, Mapping)]
    if columns and not tables:
        raise InputError("`columns` is for rows with named columns. Leave it out.")
    # A prompt that is missing from one row must not pass for an implicit one.
    blank = {"prompt": None} if any("prompt" in row for row in tables) else {}
    comparisons = []
    for where, row in placed:
        try:
            if isinstance(row, Mapping):
                cells = {str(name): _cell(value) for name, value in row.items()}
                cells = {n: without_padding(v) for n, v in cells.items()} if is_arrow else cells
                row = _from_columns(renamed(blank | cells, columns))
            comparisons.append(_checked(row))
        except RowError as error:
            raise InputError(f"{where}: {error}. Correct that, or remove the row.") from None
    return comparisons


def _checked(row: Any) -> Comparison:
    if not isinstance(row, tuple | list) or len(row) != 3:
        raise RowError(f"found {row!r:.40}, where (prompt, response, response) belongs")
    is_chat = isinstance(row[0], list)
    prompt = messages_of(row[0], "prompt", "user") if is_chat else _text(row[0], "the prompt")
    first, second = (_text(response, "a response") for response in row[1:])
    if not (first.strip() and second.strip()):
        raise RowError("a response is empty")
    return prompt, first, second


def _from_columns(row: Row) -> Comparison:
    first = row.get("chosen")
    if row.get("prompt") is None and isinstance(first, str) and _LAST_TURN in first:
        row = {name: value for name, value in row.items() if name != "prompt"}
    pair = as_pair(row)
    if unused := [name for name in TEMPLATE_COLUMNS if name in pair]:
        raise RowError(f"it has {unused[0]!r}, but a reward is given only a prompt and a response")
    prompt, first, second = pair.get("prompt"), pair["chosen"], pair["rejected"]
    if isinstance(first, str):
        return (prompt, first, second) if prompt else _split_texts(first, second)
    if first[:-1] != second[:-1] or {first[-1]["role"], second[-1]["role"]} != {"assistant"}:
        raise RowError("the conversations must differ only in a last turn by the assistant")
    for name in ("tool_calls", "reasoning_content"):
        if first[-1].get(name) or second[-1].get(name):
            raise RowError(f"a response has {name!r}, but only its text is rewritten and scored")
    turns = [*(prompt or ()), *first[:-1]]
    is_text = len(first) == 1 and turns == [{"role": "user", "content": row.get("prompt")}]
    return row["prompt"] if is_text else turns, first[-1]["content"], second[-1]["content"]


def _split_texts(first: str, second: str) -> Comparison:
    """Texts that begin with their prompt. It ends with a transcript's last speaker, or a word."""
    head, mark, _ = first.rpartition(_LAST_TURN)
    if mark and not second.startswith(head + mark):
        raise RowError("the transcripts must differ only in a last turn by the assistant")
    shared = first[: min(shared_length(first, second), len(first.rstrip()), len(second.rstrip()))]
    prompt = head + mark or re.sub(r"\s+\S*\Z", "", shared)
    return prompt, first.removeprefix(prompt), second.removeprefix(prompt)


def _cell(value: Any, *, is_nested: bool = False) -> Any:
    """A value in Python's own types. A data frame has arrays, and NaN for an empty cell."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_cell(item, is_nested=True) for item in value]
    if isinstance(value, dict):
        return {key: _cell(item, is_nested=True) for key, item in value.items()}
    if is_nested:
        return value
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value) if type(value) is int else value  # An answer may be 19.


def _turn_text(turn: Row) -> str:
    return " ".join(str(turn[name]) for name in ("content", "tool_calls") if turn.get(name))


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise RowError(f"{what} is {value!r:.40}, not text")
    return str(value)
