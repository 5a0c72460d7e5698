"""The files `samples_TASK_DATE.jsonl` that lm-evaluation-harness writes with `--log_samples`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offprints.shared.io.records import Record, column_name
from offprints.shared.io.text import read_text

from .log import Row

FILE_NAME = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl(\.gz)?")
# Older releases do not list a sample's metrics. They are all its other fields.
_NO_METRICS = {
    *("doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter"),
    *("doc_hash", "prompt_hash", "target_hash"),
}
# Under these names a sample has its log-likelihood, alone or before its length. Higher is better.
# A positive value is no log-likelihood, but a task's own metric of that name.
_LIKELIHOODS = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")


def is_sample(fields: Mapping[str, Any]) -> bool:
    """Whether the harness wrote this record."""
    return "doc_id" in fields and "filtered_resps" in fields


def lower_is_better(path: Path) -> list[str]:
    """The metrics of which the run's `results_DATE.json`, if it lies beside `path`, says so."""
    match = FILE_NAME.fullmatch(path.name)
    if not match or not (results := path.with_name(f"results_{match[2]}.json")).is_file():
        return []
    metrics = json.loads(read_text(results)).get("higher_is_better", {}).get(match[1], {})
    return [name for name, is_higher in metrics.items() if is_higher is False]


def rows(path: Path, records: Iterable[Record]) -> Iterator[Row]:
    """A row for each sample and filter."""
    match = FILE_NAME.fullmatch(path.name)
    for record in records:
        fields = record.fields
        names = fields.get("metrics") or [name for name in fields if name not in _NO_METRICS]
        scores = {name: fields.get(column_name(name)) for name in names}
        for name in _LIKELIHOODS:
            value = scores.get(name)
            value = value[0] if isinstance(value, list) else value
            if name in scores and not (isinstance(value, float) and value > 0):
                del scores[name]
                scores["log_likelihood"] = value
        answer_filter = fields.get("filter", "none")
        yield Row(
            record.where,
            match[1] if match else "",
            fields.get("doc_id"),
            scores,
            {name: value for name, value in fields.items() if name not in _LIKELIHOODS},
            content=str(fields.get("doc_hash", "")),
            variant="" if answer_filter == "none" else f",{answer_filter}",
        )
