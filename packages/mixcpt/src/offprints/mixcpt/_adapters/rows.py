"""Documents, instructions and preferences in their usual layouts, brought into one form each."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from typing import Any, Literal

from offprints.shared.errors import InputError
from offprints.shared.io.records import column_name
from offprints.shared.validate import check_int

from .sources import Source, source_records

logger = logging.getLogger(__name__)

Kind = Literal["domain", "instructions", "preferences"]
Row = dict[str, Any]
Messages = list[dict[str, str]]

_QUERIES = ("prompt", "instruction", "question", "query", "input")
_RESPONSES = ("completion", "response", "output", "answer")
_CONVERSATIONS = ("messages", "conversations")
_SYSTEMS = ("system", "system_prompt")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.
_LAYOUTS = {
    "instructions": [*product(_QUERIES, _RESPONSES), *zip(_CONVERSATIONS)],
    "preferences": [("chosen", "rejected")],
}
_TEMPLATED = re.compile(
    r"\s*((<s>|<bos>)\s*)?(<\|(im_start|begin_of_text|start_header_id|user|system)\|>"
    r"|<start_of_turn>|\[INST\]|### (Instruction|Human|User)\b|Human: .*\n\nAssistant:)",
    flags=re.DOTALL,
)
_QUOTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _BadRow(Exception):
    """What is wrong with a row."""


class Reader:
    """Yields the valid rows of sources, and counts the others.

    Args:
        text_column: The column that holds a document.
        limit: How many rows of a source are read at most.
        drop_bad_rows: Leave a bad row out with a warning, instead of raising.
    """

    def __init__(
        self, *, text_column: str = "text", limit: int | None = None, drop_bad_rows: bool = False
    ) -> None:
        if limit is not None:
            check_int("limit", limit)
        self._column, self._limit = column_name(text_column), limit
        self._drop = drop_bad_rows
        self.skipped = 0  # Of the source that was last read to its end.

    def documents(self, source: Source, name: str = "domain") -> Iterator[Row]:
        """Rows of `origin` and `text`. Blank ones are skipped."""
        found = source_records(source, name, layouts=[(self._column,)], text_column=self._column)
        return self._valid_rows(found, name, lambda fields: _document(fields, self._column))

    def dialogues(self, source: Source, kind: Kind | None = None) -> Iterator[Row]:
        """Rows of `origin`, `prompt`, and `completion` or else `chosen` and `rejected`.

        Without a `kind`, the first row says whether they are instructions or preferences.
        """
        name = kind or "rows"
        layouts = _LAYOUTS[kind] if kind else _LAYOUTS["preferences"] + _LAYOUTS["instructions"]

        def parse(fields: Row) -> Row:
            nonlocal kind
            kind = kind or ("preferences" if "chosen" in fields else "instructions")
            return _preference(fields) if kind == "preferences" else _instruction(fields)

        return self._valid_rows(source_records(source, name, layouts=layouts), name, parse)

    def _valid_rows(
        self, found: Iterator, name: str, parse: Callable[[Row], Row | None]
    ) -> Iterator[Row]:
        kept, blank, bad, first, where = 0, 0, 0, "", name
        for record in islice(found, self._limit):
            where = record.where
            try:
                row = parse(record.fields)
            except _BadRow as problem:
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
    """A dialogue with no template and no roles: the query, then the response that was chosen."""
    return "\n".join(turn["content"] for turn in [*row["prompt"], *response_of(row)])


def response_of(row: Mapping[str, Any]) -> Messages:
    """An instruction's completion, or a preference's chosen side."""
    return row["chosen"] if "chosen" in row else row["completion"]


def _document(fields: Row, column: str) -> Row | None:
    text = fields[_find_column(fields, (column,), " (`text_column` names another)")]
    return None if isinstance(text, str) and not text.strip() else {"text": _text(text, column)}


def _instruction(fields: Row) -> Row:
    if whole := next((name for name in _CONVERSATIONS if fields.get(name) is not None), None):
        turns = _messages(fields[whole], whole)
    else:
        turns = _dialogue(fields, _find_column(fields, _RESPONSES + _CONVERSATIONS))
    prompt, completion = _split_last_turn(turns, fields)
    return {"prompt": prompt, "completion": completion}


def _preference(fields: Row) -> Row:
    sides = (_dialogue(fields, _find_column(fields, (side,))) for side in ("chosen", "rejected"))
    (prompt, chosen), (other, rejected) = (_split_last_turn(turns, fields) for turns in sides)
    if prompt != other:
        raise _BadRow("'chosen' and 'rejected' differ before their last turn")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _dialogue(fields: Row, response: str) -> Messages:
    """The row's query and one response, unless that response is a whole conversation."""
    turns = _turns(fields[response], response, "assistant")
    if turns[0]["role"] != "assistant":
        return turns
    name = _find_column(fields, _QUERIES)
    query = fields[name]
    for extra in ("input", "context"):  # As in Alpaca and Dolly.
        if extra != name and isinstance(query, str) and _is_text(fields.get(extra)):
            query = f"{query}\n\n{fields[extra]}"
    return _turns(query, name, "user") + turns


def _split_last_turn(turns: Messages, fields: Row) -> tuple[Messages, Messages]:
    """The prompt, with any system message and history from `fields`, and the response."""
    *prompt, last = turns
    if last["role"] != "assistant" or not prompt:
        raise _BadRow("the conversation is not a query and then the assistant's response")
    if _TEMPLATED.match(prompt[0]["content"]):
        raise _BadRow("the query is already in a chat template, which stage 1 must not see")
    if len(prompt) == 1:
        prompt = _history(fields.get("history")) + prompt
    system = next((name for name in _SYSTEMS if _is_text(fields.get(name))), None)
    if system and prompt[0]["role"] != "system":
        prompt = _turns(fields[system], system, "system") + prompt
    return prompt, [last]


def _history(value: Any) -> Messages:
    """Earlier turns, as LLaMA-Factory keeps them: pairs of a query and its response."""
    if not value or not isinstance(value, list | str):  # An empty cell may be NaN.
        return []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise _BadRow(f"'history' is {value!r:.40}, not a list of [query, response] pairs")
    turns = (turn for pair in value for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": _text(text, "history")} for role, text in turns]


def _turns(value: Any, name: str, role: str) -> Messages:
    if isinstance(value, list):
        return _messages(value, name)
    if _QUOTED_MESSAGES.match(text := _text(value, name)):
        raise _BadRow(f"{name!r} is a list of messages written as text (JSON Lines has real lists)")
    return [{"role": role, "content": text}]


def _messages(value: Any, name: str) -> Messages:
    if not isinstance(value, list) or not value:
        raise _BadRow(f"{name!r} is {value!r:.40}, not a list of messages")
    turns = []
    for message in value:
        fields = message if isinstance(message, Mapping) else {}
        role = fields.get("role") or fields.get("from")
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not _is_text(role) or not isinstance(content, str) or fields.get("tool_calls"):
            raise _BadRow(f"{name!r} holds {message!r:.40}, not a 'role' with a text as 'content'")
        if content.strip() or role != "system":
            role = str(role).lower()
            turns.append({"role": _ROLES.get(role, role), "content": _text(content, name)})
    return turns or _messages([], name)


def _find_column(fields: Row, names: tuple[str, ...], hint: str = "") -> str:
    """The first of `names` that holds a value, or else the first that the row has."""
    if present := [name for name in names if name in fields]:
        return next((name for name in present if fields[name] is not None), present[0])
    wanted, found = (", ".join(map(repr, part)) for part in (names, fields))
    wanted = " or ".join(wanted.rsplit(", ", 1))
    raise _BadRow(f"there is no column {wanted}, only {found:.200}{hint}")


def _text(value: Any, name: str) -> str:
    if value is None:
        raise _BadRow(f"{name!r} is missing")
    if not isinstance(value, str):
        raise _BadRow(f"{name!r} is {value!r:.40}, not text")
    if not value.strip():
        raise _BadRow(f"{name!r} is empty")
    if _SURROGATE.search(value):
        raise _BadRow(f"{name!r} holds half of a Unicode character")
    return value


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
