"""What the trainer does to texts and conversations before TRL tokenises them."""

import copy
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from datasets import Dataset, Features, List, Value
from trl.data_utils import is_conversational, maybe_convert_to_chatml

from offprints.shared.errors import InputError
from offprints.shared.io.pairs import TEMPLATE_COLUMNS, Row, with_system
from offprints.shared.lm.chat import as_turns
from offprints.shared.lm.prompts import ChatTemplate, encode_plain
from offprints.shared.trainer.tables import with_columns

_REST, _TEXT = "_rest", Value("string")
_TURNS = List({"role": _TEXT, "content": _TEXT, _REST: _TEXT})
_PARTS = {"tools": _TEXT, "chat_template_kwargs": {_REST: _TEXT}}


def added_bos(tokenizer: Any) -> str:
    """The BOS token, if the tokenizer puts it before each text. A text's own would be a second."""
    return tokenizer.bos_token if encode_plain(tokenizer, "") == [tokenizer.bos_token_id] else ""


def prepare_texts(dataset: Any, tokenizer: Any, args: Any, *, is_training: bool) -> Any:
    """Pack conversations, with `args.system`, and take a doubled BOS token off each plain text."""
    first = next(iter(dataset), {})
    if "input_ids" not in first and is_conversational(
        maybe_convert_to_chatml(copy.deepcopy(first))
    ):
        if args.system is not None:
            ChatTemplate(tokenizer).check_system()
        return _packed(dataset, first, args.system)
    if is_training and (args.system is not None or args.chat_template_kwargs):
        raise InputError(
            "`system` and `chat_template_kwargs` are for conversations, and these rows are plain "
            "text or tokens. Leave them out."
        )
    bos, column = added_bos(tokenizer), "prompt" if "prompt" in first else args.dataset_text_field
    if not bos or "input_ids" in first or not isinstance(first.get(column), str):
        return dataset
    if isinstance(dataset, Dataset) and not any(text.startswith(bos) for text in dataset[column]):
        return dataset
    return dataset.map(lambda row: {column: row[column].removeprefix(bos)})


def reading_packed(tokenizer: Any) -> Any:
    """A copy of a tokenizer or processor whose template reads the rows of `prepare_texts`."""
    reader = copy.copy(tokenizer)
    reader.apply_chat_template = partial(_render_packed, tokenizer.apply_chat_template)
    return reader


def _packed(dataset: Any, first: Row, system: str | None) -> Any:
    """Conversations with all but role and text as JSON text, which no step of TRL's can alter.

    Each `map` would otherwise give a tool call the other calls' arguments, or round a number.
    """
    converted = maybe_convert_to_chatml(copy.deepcopy(dict(first)))
    names = [n for n in ("prompt", "completion", "messages") if isinstance(converted.get(n), list)]
    parts = [name for name in TEMPLATE_COLUMNS if name in first]

    def pack(row: Row) -> Row:
        row = maybe_convert_to_chatml(copy.deepcopy(dict(row)))
        row[names[0]] = as_turns(with_system(row[names[0]], row), system)
        tools, variables = (row.get(name) for name in TEMPLATE_COLUMNS)
        texts = [v if isinstance(v, str) else json.dumps(v) for v in (tools, variables or {})]
        values = {"tools": texts[0] or "null", "chat_template_kwargs": {_REST: texts[1] or "{}"}}
        return {name: list(map(_pack_turn, row[name])) for name in names} | {
            name: values[name] for name in parts
        }

    features = Features(dict.fromkeys(names, _TURNS) | {name: _PARTS[name] for name in parts})
    dataset = with_columns(dataset, pack, features)
    return dataset.remove_columns("conversations") if "conversations" in first else dataset


def _pack_turn(turn: Row) -> Row:
    is_text = isinstance(turn.get("content"), str)
    rest = {name: turn[name] for name in turn if name != "content" or not is_text}
    content = turn["content"] if is_text else ""
    return {"role": turn["role"], "content": content, _REST: json.dumps(rest, default=str)}


def _render_packed(render: Callable[..., Any], conversation: Any, **options: Any) -> Any:
    def unpacked(fields: Row) -> dict[str, Any]:
        kept = {name: value for name, value in fields.items() if name != _REST}
        return kept | json.loads(fields.get(_REST, "{}"))

    return render(list(map(unpacked, conversation)), **unpacked(options))
