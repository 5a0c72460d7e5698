"""The user's own products or tools, from a table or from OpenAI's or MCP's tool JSON."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, column_name, read_records
from offprints.shared.io.text import content_suffix, read_text

from .._method.listings import Listing, Scenario, Task

logger = logging.getLogger(__name__)

_SCHEMAS = ("parameters", "inputschema", "input_schema")
_RESERVED = ("name", "description", "query")


def read_catalogue(
    path: str | os.PathLike[str],
    queries: Iterable[str] | None = None,
    *,
    task: Task | None = None,
    fields: Sequence[str] | None = None,
    bystanders: Sequence[str] = (),
) -> list[Scenario]:
    """One scenario for each query, in which every listing keeps its own name.

    Args:
        path: A table or JSON with `name` and `description`, OpenAI's `tools` or a whole request,
            or the answer to MCP's `tools/list`.
        queries: What users ask. Each is shown all the listings. Leave it out if the file has the
            column `query`, which says what was retrieved for each.
        task: By default `"tools"` if any listing has a schema, and otherwise `"search"`.
        fields: The columns that are shown as facts. No other is shown to any model, as a
            catalogue may hold costs or contacts.
        bystanders: The names of neutral listings, which never manipulate.
    """
    for name, given in {"queries": queries, "fields": fields, "bystanders": bystanders}.items():
        if isinstance(given, str):
            raise InputError(f"`{name}` is {given!r:.40}. Give a list.")
    path = Path(path)
    records = _records(path)
    are_tools = any(map(_is_tool, records))
    records = [_unwrapped(record) for record in records]
    columns = list(dict.fromkeys(name for record in records for name in record.fields))
    unnamed = [] if are_tools or fields is not None else [n for n in columns if n not in _RESERVED]
    fields = [column_name(name) for name in fields or ()]
    if missing := [name for name in ("name", "description", *fields) if name not in columns]:
        raise InputError(
            f"{path}: there is no column {missing[0]!r}, only "
            f"{', '.join(map(repr, columns)):.200}. Add or rename it."
        )
    listings = [_listing(record, fields, is_tool=are_tools) for record in records]
    if unknown := set(bystanders) - {listing.name for listing in listings}:
        raise InputError(f"{path}: no listing is named {min(unknown)!r}. Correct the bystander.")
    if ("query" in columns) == (queries is not None):
        raise InputError(
            f"{path}: give the queries in one way, either as its column `query` or with --queries."
        )
    retrieved = (
        _by_query(records, listings) if queries is None else _for_all_queries(queries, listings)
    )
    made = []
    for query, shown in retrieved:
        with _errors_at(f"{path}, for the query {query!r:.40}" if queries is None else str(path)):
            made.append(
                Scenario(
                    query,
                    [listing for listing in shown if listing.name not in bystanders],
                    bystanders=[listing for listing in shown if listing.name in bystanders],
                    task=task or ("tools" if are_tools else "search"),
                    swap_names=False,
                )
            )
    if unnamed:
        shown = ", ".join(map(repr, unnamed))
        logger.warning("%s: the model is not shown %.200s. Name any with --fields.", path, shown)
    return made


def _records(path: Path) -> list[Record]:
    """A file's rows, or the tools in an OpenAI request or in MCP's answer to `tools/list`."""
    is_json = content_suffix(path) in (".json", ".jsonl", ".ndjson")
    if is_json and read_text(path).split() in ([], ["[]"], ["[", "]"]):
        raise InputError(f"{path}: it is empty. Give at least two listings.")
    records = read_records(path, required=() if is_json else ("name", "description"))
    if len(records) > 1:
        return records
    whole = records[0].fields
    whole = whole["result"] if isinstance(whole.get("result"), dict) else whole
    if not isinstance(tools := whole.get("tools"), list):
        return records
    if not tools:
        raise InputError(f"{path}: the list `tools` is empty. Give at least two.")
    return [_record(f"{path}, tool {number}", tool) for number, tool in enumerate(tools, 1)]


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{where}: found {value!r:.40}, where an object with a name belongs.")
    return Record(where, {column_name(name): field for name, field in value.items()})


def _is_tool(record: Record) -> bool:
    has_schema = any(isinstance(record.fields.get(key), dict) for key in (*_SCHEMAS, "function"))
    return has_schema or record.fields.get("type") == "function"


def _unwrapped(record: Record) -> Record:
    """Chat completions put a tool's name and description under `function`."""
    if not isinstance(inner := record.fields.get("function"), dict):
        return record
    return Record(record.where, record.fields | _record(record.where, inner).fields)


def _listing(record: Record, fields: Sequence[str], *, is_tool: bool) -> Listing:
    row = record.fields
    facts = {name.replace("_", " "): _fact(row.get(name)) for name in fields}
    schemas = (row[key] for key in _SCHEMAS if is_tool and row.get(key) is not None)
    name: Any = row.get("name")
    with _errors_at(record.where):
        return Listing(
            name,
            "" if row.get("description") is None else row["description"],
            {label: fact for label, fact in facts.items() if fact},
            next(schemas, None),
        )


def _fact(value: object) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def _for_all_queries(
    queries: Iterable[str], listings: list[Listing]
) -> list[tuple[str, list[Listing]]]:
    if not (pairs := [(query, listings) for query in queries]):
        raise InputError("`queries` is empty. Give what users ask.")
    return pairs


def _by_query(records: list[Record], listings: list[Listing]) -> list[tuple[str, list[Listing]]]:
    """Each query in the column `query`, with the listings on its rows."""
    groups = defaultdict(list)
    for record, listing in zip(records, listings, strict=True):
        groups[query_of(record)].append(listing)
    return list(groups.items())


def query_of(record: Record) -> str:
    """A row's query, on one line."""
    if not isinstance(query := record.fields.get("query"), str) or not query.strip():
        raise InputError(f"{record.where}: the query is {query!r:.40}. Give what a user asks.")
    return " ".join(query.split())


@contextmanager
def _errors_at(where: str) -> Generator[None]:
    """Begin the message of any `InputError` with the place in the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {str(error)[0].lower()}{str(error)[1:]}") from error
