"""The files of the command `bridge`: a user's rows and functions in, and bridged pairs out."""

import json
import pkgutil
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared.errors import InputError, first_line
from offprints.shared.records import read_records
from offprints.shared.results import replacing
from offprints.shared.trl import has_splits, is_file, load_split

from ._datasets import filled, listed
from ._report import BRIDGING
from ._request import Row

_PAIRS, _SUMMARY = "pairs.jsonl", "bridge.json"


def read_rows(
    source: str, *, split: str | None, required: tuple[str, ...]
) -> tuple[list[Row], list[str]]:
    """Every column of a file or data set, and what to call each row."""
    if split and not has_splits(source):
        raise InputError(f"{source} has no splits. Leave out --split.")
    if not is_file(source):
        return listed(load_split(source, split=split or "train"), source)
    records = read_records(source, required=required)
    return filled([record.fields for record in records]), [record.where for record in records]


def load_function(spec: str, flag: str) -> Any:
    """The function that "FILE.py:NAME" or "MODULE:NAME" names."""
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise InputError(f"{flag} is {spec!r}. Name a function as FILE.py:NAME or MODULE:NAME.")
    is_path = source.endswith(".py")
    # As for a script, what lies beside it can be imported.
    sys.path.append(str(Path(source).resolve().parent if is_path else Path.cwd()))
    try:
        found = runpy.run_path(source).get(name) if is_path else pkgutil.resolve_name(spec)
    except Exception as error:
        raise InputError(f"{flag}: {source} cannot be loaded ({first_line(error)}).") from error
    if not callable(found):
        raise InputError(f"{flag}: {source} has no function {name!r}.")
    return found


def check_free(folder: Path, source: str) -> None:
    """Refuse to write over anything but an earlier bridging's pairs, which its cache can remake."""
    target = folder / _PAIRS
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    if target.resolve() == Path(source).resolve():
        raise InputError(f"{target} is the input, and would be overwritten. Choose another --out.")
    if (folder / _SUMMARY).exists():
        earlier = BRIDGING.read(folder / _SUMMARY)["data"]
        if Path(earlier).resolve() != Path(source).resolve():
            raise InputError(f"{folder} holds the pairs of {earlier}. Choose another --out.")
    elif target.exists():
        raise InputError(f"{target} would be overwritten. Choose another --out.")


def write_pairs(folder: Path, rows: list[dict[str, Any]], summary: Mapping[str, Any]) -> None:
    """Save the pairs, and the summary that marks them as ours."""
    with replacing(folder / _PAIRS) as draft:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(f"{json.dumps(row, ensure_ascii=False, default=str)}\n" for row in rows)
        BRIDGING.write(folder / _SUMMARY, summary)
