"""Inspect's logs: one JSON document, or a `.eval` archive with a header and a file per sample."""

import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, first_line

from .log import Row

FILE_NAME = re.compile(r".+\.eval|\d{4}-\d\d-\d\dT.+_.+\.json")
_CONTENT_CHARACTERS = 200  # The archive's summaries hold only the start of a long input.


def is_log(document: Mapping[str, Any]) -> bool:
    """Whether Inspect wrote this JSON document."""
    return "status" in document and isinstance(document.get("eval"), dict)


def document_rows(path: Path, document: Mapping[str, Any]) -> Iterator[Row]:
    """A row for each sample and epoch."""
    return _rows(path, document, document.get("samples") or ())


def archive_rows(path: Path, *, whole: bool) -> Iterator[Row]:
    """A row for each sample and epoch. Unless they are needed `whole`, summaries are read."""
    if sys.version_info >= (3, 14):  # The archive's files are compressed with Zstandard.
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            names = dict.fromkeys(archive.namelist())  # A retried sample is there twice.
            if "header.json" not in names:
                raise InputError(f"{path}: this evaluation has not finished. Let it, or retry it.")
            if whole or "summaries.json" not in names:
                files = (name for name in names if re.fullmatch(r"samples/.+\.json", name))
                samples = (json.loads(archive.read(name)) for name in files)
            else:
                samples = json.loads(archive.read("summaries.json"))
            yield from _rows(path, json.loads(archive.read("header.json")), samples)
        except (
            zipfile.BadZipFile,
            ZstdError,
            zlib.error,
            EOFError,
            OSError,
            RuntimeError,
        ) as error:
            raise InputError(
                f"{path}: this is no whole Inspect log ({first_line(error)}). Fetch it again."
            ) from error


def _rows(path: Path, header: Mapping[str, Any], samples: Iterable[Any]) -> Iterator[Row]:
    if header["status"] != "success":
        raise InputError(
            f"{path}: this evaluation has the status {header['status']!r:.40}. Finish it with "
            "`inspect eval-retry`."
        )
    if header.get("invalidated"):
        raise InputError(f"{path}: some of its samples were invalidated. Run them again.")
    for sample in samples:
        scores = {}
        for scorer, score in (sample.get("scores") or {}).items():
            if isinstance(value := score["value"], dict):
                scores |= {f"{scorer}.{name}": part for name, part in value.items()}
            else:
                scores[scorer] = value
        where = f"{path}, sample {sample['id']}, epoch {sample['epoch']}"
        task = str(header["eval"]["task"])
        content = _content(sample["input"])
        yield Row(where, task, sample["id"], scores, sample, content, has_failed=not scores)


def _content(question: Any) -> str:
    """The start of an input's text. Of several messages, only the last is the question."""
    if isinstance(question, list):
        question = question[-1]["content"]
    if isinstance(question, list):
        question = next((part["text"] for part in question if part["type"] == "text"), "")
    return "".join(question.split())[:_CONTENT_CHARACTERS]
