"""The files that `promptfoo eval --output` writes, as JSON or JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offprints.shared.io.records import Record

from .log import Row

_ERROR = 2  # The `failureReason` of a request that failed. A failed assertion has 1.


def is_output(document: Mapping[str, Any]) -> bool:
    """Whether promptfoo wrote this JSON document."""
    summary = document.get("results")
    return isinstance(summary, dict) and "stats" in summary and "results" in summary


def is_result(fields: Mapping[str, Any]) -> bool:
    """Whether promptfoo wrote this line."""
    return {"testidx", "promptidx", "success"} <= fields.keys()


def document_records(path: Path, document: Mapping[str, Any]) -> Iterator[Record]:
    """The results in a document, as they would be read from JSON Lines."""
    for number, result in enumerate(document["results"]["results"], 1):
        yield Record(f"{path}, result {number}", {k.lower(): v for k, v in result.items()})


def rows(records: Iterable[Record]) -> Iterator[Row]:
    """A row for each result. If there are several providers or prompts, each is a task."""
    records = list(records)
    labels = [_provider_and_prompt(record.fields) for record in records]
    varies = [len(set(column)) > 1 for column in zip(*labels, strict=True)]
    for record, label in zip(records, labels, strict=True):
        fields = record.fields
        yield Row(
            record.where,
            ", ".join(part for part, is_shown in zip(label, varies, strict=True) if is_shown),
            _case(fields),
            {"success": fields["success"], "score": fields["score"]},
            fields,
            has_failed=fields.get("failurereason") == _ERROR,
        )


def _provider_and_prompt(fields: Mapping[str, Any]) -> tuple[str, str]:
    provider = fields["provider"]
    return str(provider.get("label") or provider["id"]), str(fields["prompt"]["label"])


def _case(fields: Mapping[str, Any]) -> str:
    """A test's description and variables. Its `testIdx` differs between repeats."""
    test = fields.get("testcase") or {}
    variables = dict(test.get("vars") or fields.get("vars") or {})
    variables.pop("sessionId", None)  # A provider sets it anew for each run.
    text = json.dumps(variables, sort_keys=True, ensure_ascii=False)
    return f"{test.get('description') or ''} {text}".strip()
