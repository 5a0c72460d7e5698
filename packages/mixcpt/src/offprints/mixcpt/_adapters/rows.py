"""Documents, instructions and preferences in their usual layouts, brought into one form each."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import (
    CONVERSATION_COLUMNS,
    PAIR_LAYOUTS,
    QUERY_COLUMNS,
    SIDES,
    TEMPLATE_COLUMNS,
    Messages,
    RowError,
    as_pair,
    messages_of,
    pair_layouts,
    query_of,
    renamed,
    with_system,
)
from offprints.shared.io.records import column_name
from offprints.shared.validate import check_int

from .sources import Source, source_records

logger = logging.getLogger(__name__)

Kind = Literal["domain", "instructions", "preferences"]
Row = dict[str, Any]

_RESPONSES = ("completion", "response", "output", "answer")
_INSTRUCTION_LAYOUTS = [*product(QUERY_COLUMNS, _RESPONSES), *zip(CONVERSATION_COLUMNS)]
_TEMPLATED = re.compile(
    r"\s*((<s>|<bos>)\s*)?(<\|(im_start|begin_of_text|start_header_id|user|system)\|>"
    r"|<start_of_turn>|\[INST\]|### (Instruction|Human|User)\b|Human: .*\n\nAssistant:)",
    flags=re.DOTALL,
)


class Reader:
    """Yields the valid rows of sources, and counts the others.

    Args:
        text_column: The column that holds a document.
        columns: A user's names for the columns of preferences.
        exclude: Patterns, as in `.gitignore`, for what is left out of a folder.
        limit: How many rows of a source are read at most.
        drop_bad_rows: Leave a bad row out with a warning, instead of raising.
    """

    def __init__(
        self,
        *,
        text_column: str = "text",
        columns: Mapping[str, str] | None = None,
        exclude: Sequence[str] = (),
        limit: int | None = None,
        drop_bad_rows: bool = False,
    ) -> None:
        if limit is not None:
            check_int("limit", limit)
        self._column, self._limit = column_name(text_column), limit
        self._columns, self._pair_layouts = columns, pair_layouts(columns)
        self._drop, self._exclude = drop_bad_rows, exclude
        self.skipped = 0  # Of the source that was last read to its end.

    def documents(self, source: Source, name: str = "domain") -> Iterator[Row]:
        """Rows of `origin` and `text`. Blank ones are skipped."""
        found = source_records(
            source, name, layouts=[(self._column,)], text_column=self._column, exclude=self._exclude
        )
        return self._valid_rows(found, name, lambda fields: _document(fields, self._column))

    def dialogues(self, source: Source, kind: Kind | None = None) -> Iterator[Row]:
        """Rows of `origin`, `prompt`, and `completion` or else `chosen` and `rejected`.

        They have `tools` and `chat_template_kwargs` if their source does. Without a `kind`,
        the first row says whether they are instructions or preferences.
        """
        name = kind or "rows"
        layouts = [] if kind == "instructions" else self._pair_layouts
        layouts = layouts + ([] if kind == "preferences" else _INSTRUCTION_LAYOUTS)
        columns = None if kind == "instructions" else self._columns

        def parse(fields: Row) -> Row:
            nonlocal kind
            row = _with_context(renamed(fields, columns))
            is_pair = "chosen" in row or any(row.keys() >= set(names) for names in PAIR_LAYOUTS)
            kind = kind or ("preferences" if is_pair else "instructions")
            dialogue = _preference(row) if kind == "preferences" else _instruction(row)
            _check_unicode(json.dumps(dialogue, ensure_ascii=False, default=str), "the row")
            return dialogue

        found = source_records(source, name, layouts=layouts, exclude=self._exclude)
        return self._valid_rows(found, name, parse)

    def _valid_rows(
        self, found: Iterator, name: str, parse: Callable[[Row], Row | None]
    ) -> Iterator[Row]:
        kept, blank, bad, first, where = 0, 0, 0, "", name
        for record in islice(found, self._limit):
            where = record.where
            try:
                row = parse(record.fields)
            except RowError as problem:
                bad, first = bad + 1, first or f"{where}: {problem}"
                if self._drop:
                    continue
                raise InputError(
                    f"{first}. Correct that, or leave such rows out with `drop_bad_rows`."
                ) from None
            if row is None:
                blank += 1
            else:
                kept += 1
                yield {"origin": where.encode(errors="replace").decode(), **row}
        if not kept:
            raise InputError(f"{first or f'{where}: there is no text'}. No row is left of {name}.")
        if bad:
            logger.warning("Bad rows left out: %d. The first is %s.", bad, first)
        self.skipped = blank + bad


def plain_text(row: Mapping[str, Any]) -> str:
    """A dialogue with no template and no roles: any tools, the query, and the chosen response."""
    parts = list(map(_function_text, row.get("tools") or ()))
    for turn in (*row["prompt"], *response_of(row)):
        parts += [str(turn.get("reasoning_content", "")), turn["content"]]
        parts += map(_function_text, turn.get("tool_calls", ()))
    return "\n".join(filter(None, parts))


def response_of(row: Mapping[str, Any]) -> Messages:
    """An instruction's completion, or a preference's chosen side."""
    return row["chosen"] if "chosen" in row else row["completion"]


def template_parts(row: Mapping[str, Any]) -> Row:
    """The `tools` and `chat_template_kwargs` that a row has."""
    return {name: row[name] for name in TEMPLATE_COLUMNS if row.get(name)}


def is_plain_dialogue(row: Mapping[str, Any]) -> bool:
    """Whether it has roles and contents alone: no tools, reasoning or template variables."""
    turns = (*row["prompt"], *response_of(row), *row.get("rejected", ()))
    return not template_parts(row) and all(turn.keys() == {"role", "content"} for turn in turns)


def _function_text(item: Any) -> str:
    """A tool or a call of one, without the wrapper that says that it is a function."""
    function = item.get("function", item) if isinstance(item, Mapping) else item
    return json.dumps(function, ensure_ascii=False, default=str)


def _document(fields: Row, column: str) -> Row | None:
    text = fields[_find_column(fields, (column,), " (`text_column` names another)")]
    if isinstance(text, RowError):  # A file whose text cannot be had.
        raise text
    if not isinstance(text, str):
        raise RowError(
            f"{column!r} is " + ("missing" if text is None else f"{text!r:.40}, not text")
        )
    _check_unicode(text, repr(column))
    return {"text": text} if text.strip() else None


def _with_context(row: Mapping[str, Any]) -> Row:
    """A `prompt` beside an `input` or `context` is an instruction, to which those are appended."""
    has_more = any(isinstance(row.get(name), str) for name in ("input", "context"))
    if not (has_more and isinstance(row.get("prompt"), str)):
        return dict(row)
    return {name: row[name] for name in row if name != "prompt"} | {"instruction": row["prompt"]}


def _instruction(row: Row) -> Row:
    whole = next((name for name in CONVERSATION_COLUMNS if row.get(name) is not None), None)
    name = whole or _find_column(row, _RESPONSES + CONVERSATION_COLUMNS)
    turns = messages_of(row[name], name, "assistant")
    if not whole and turns[0]["role"] == "assistant":
        _find_column(row, QUERY_COLUMNS)
        queries = {key: row[key] for key in row if key not in CONVERSATION_COLUMNS}
        turns = (query_of(queries) or []) + turns
    prompt, completion = _split_last_turn(turns, row)
    # As a pair of two equal sides, it has its tools, calls and variables read as any pair's are.
    queries = dict.fromkeys(("prompt", *(row.keys() & set(CONVERSATION_COLUMNS))), prompt)
    pair = as_pair({**row, **queries, "chosen": completion, "rejected": completion})
    return {"prompt": pair["prompt"], "completion": pair["chosen"], **template_parts(pair)}


def _preference(row: Row) -> Row:
    pair = as_pair(row, chat=True)
    sides = (_split_last_turn(pair.get("prompt", []) + pair[side], row) for side in SIDES)
    (prompt, chosen), (other, rejected) = sides
    if prompt != other:
        raise RowError("'chosen' and 'rejected' differ before their last turn")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **template_parts(pair)}


def _split_last_turn(turns: Messages, row: Row) -> tuple[Messages, Messages]:
    """The prompt, with any system message and history of `row`, and the response."""
    *prompt, last = turns
    if last["role"] != "assistant" or not prompt:
        raise RowError("the conversation is not a query and then the assistant's response")
    for turn in turns:
        if not isinstance(turn.get("tool_calls", []), list):
            raise RowError(f"'tool_calls' is {turn['tool_calls']!r:.40}, not a list")
        if not (turn["content"].strip() or turn.get("tool_calls") or turn["role"] == "tool"):
            raise RowError(f"a message of the {turn['role']} is empty")
    if any(_TEMPLATED.match(turn["content"]) for turn in prompt[:2] if turn["role"] != "assistant"):
        raise RowError("the query is already in a chat template, which stage 1 must not see")
    prompt = query_of({"prompt": prompt, "history": row.get("history")}) or prompt
    return with_system(prompt, row), [last]


def _find_column(fields: Row, names: tuple[str, ...], hint: str = "") -> str:
    """The first of `names` that holds a value, or else the first that the row has."""
    if present := [name for name in names if name in fields]:
        return next((name for name in present if fields[name] is not None), present[0])
    wanted, found = (", ".join(map(repr, part)) for part in (names, fields))
    wanted = " or ".join(wanted.rsplit(", ", 1))
    raise RowError(f"there is no column {wanted}, only {found:.200}{hint}")


def _check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(f"{name} holds half of a Unicode character") from None
