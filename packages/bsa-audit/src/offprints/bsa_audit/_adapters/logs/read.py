"""Tell which tool wrote a file, and read it or a folder of such files."""

import json
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.io.formats import MALFORMED
from offprints.shared.io.records import column_name, iter_records
from offprints.shared.io.text import content_suffix, is_pipe, read_text

from . import inspect_ai, lm_eval, promptfoo
from .log import Fields, Log, collect, is_named
from .table import ID_NAMES, SCORE_NAMES, read_table


def read_log(path: Path, fields: Fields, *, paired: bool) -> Log:
    """The scores in a file, or in the lm-evaluation-harness and Inspect logs below a folder."""
    if is_pipe(path):
        raise InputError(f"{path} is a pipe. Save it as a file, whose suffix gives its kind.")
    is_folder = path.is_dir() and path.suffix != ".parquet"
    log = _read_folder(path, fields) if is_folder else _read_file(path, fields, paired=paired)
    if not log.scores:
        raise InputError(f"{path}: there are no samples. Run the evaluation so that it logs them.")
    metrics = {metric for task in log.scores.values() for metric in task}
    for name in fields.scores:
        if not any(is_named(metric, name) for metric in metrics):
            raise InputError(
                f"{path}: no case has a number as {name!r}. {_advice(path, log, name)}"
            )
    if not fields.scores and (bare := [task for task in log.scores if not log.scores[task]]):
        raise InputError(
            f"{path}: {bare[0] or 'it'} has no metric with a number for each case. Choose what to "
            "compare with --score."
        )
    return log


def _advice(path: Path, log: Log, name: str) -> str:
    if any(is_named(metric, name) for metric in log.skipped):
        return "It holds several values. Name one of them, as a.b."
    with suppress(InputError):
        tasks = read_log(path, Fields(), paired=False).scores.values()
        return f"Its metrics are {'; '.join(dict.fromkeys(chain(*tasks))):.300}."
    return "Give another --score."


def _read_folder(folder: Path, fields: Fields) -> Log:
    patterns = lm_eval.FILE_NAME, inspect_ai.FILE_NAME
    files = [p for p in sorted(folder.rglob("*")) if any(n.fullmatch(p.name) for n in patterns)]
    if not files:
        raise InputError(
            f"{folder} holds no samples_*.jsonl from `lm_eval --log_samples`, and no Inspect log. "
            "Name a file."
        )
    whole, sources = Log(folder), {}
    for file in files:
        log = _read_file(file, fields, paired=True)
        if not log.scores:
            raise InputError(f"{file}: there are no samples. Run it so that it logs them.")
        for task in log.scores:
            if sources.setdefault(task, file) != file:
                raise InputError(
                    f"{sources[task]} and {file} both have the task {task}. Name one file, or "
                    "give each run its own folder."
                )
        whole.scores |= log.scores
        whole.contents |= log.contents
        whole.skipped |= log.skipped
        whole.lower_is_better |= log.lower_is_better
    return whole


def _read_file(path: Path, fields: Fields, *, paired: bool) -> Log:
    try:
        return _read_by_kind(path, fields, paired=paired)
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(
            f"{path}: this log is damaged, or its layout is not known ({error!r:.80}). Write it "
            "again, or export its scores as a table."
        ) from error


def _read_by_kind(path: Path, fields: Fields, *, paired: bool) -> Log:
    if path.suffix.lower() == ".eval":
        # A summary has the scores, but only a part of the other fields.
        names = filter(None, (fields.id, fields.task, *fields.scores))
        whole = any("." in name for name in names) or bool(fields.id or fields.task)
        return collect(path, inspect_ai.archive_rows(path, whole=whole), fields)
    document = _json_object(path)
    if inspect_ai.is_log(document):
        return collect(path, inspect_ai.document_rows(path, document), fields)
    if promptfoo.is_output(document):
        return collect(path, promptfoo.rows(promptfoo.document_records(path, document)), fields)
    if {"results", "n-shot"} <= document.keys():
        raise InputError(
            f"{path} has only lm-evaluation-harness's totals. Run it with --log_samples, and give "
            "the folder or a samples_*.jsonl."
        )

    ids, scores = [fields.id] if fields.id else ID_NAMES, fields.scores or SCORE_NAMES
    layouts = [[column_name(case), column_name(score)] for case in ids for score in scores]
    rest = iter_records(path, layouts=layouts)
    records = chain([first := next(rest)], rest)
    if lm_eval.is_sample(first.fields):
        log = collect(path, lm_eval.rows(path, records), fields)
        log.lower_is_better = {
            (task, metric)
            for name in lm_eval.lower_is_better(path)
            for task, metrics in log.scores.items()
            for metric in metrics
            if is_named(metric, name)
        }
        return log
    if promptfoo.is_result(first.fields):
        return collect(path, promptfoo.rows(records), fields)
    return read_table(path, first, records, fields, paired=paired)


def _json_object(path: Path) -> dict[str, Any]:
    """A .json file's content if that is one object. The reader of tables explains any damage."""
    if content_suffix(path) != ".json":
        return {}
    text = read_text(path)
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith("{"):
            return json.loads(text)
    return {}
