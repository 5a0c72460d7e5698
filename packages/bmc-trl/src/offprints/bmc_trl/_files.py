"""The files of the command `bridge`: a user's rows and functions in, and bridged pairs out."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import check_out
from offprints.shared.errors import InputError
from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.records import read_records
from offprints.shared.trainer.data import has_splits, is_file, load_split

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


def check_free(folder: Path, source: str) -> None:
    """Refuse to write over anything but an earlier bridging's pairs, which its cache can remake."""
    target = folder / _PAIRS
    check_out(folder)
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
    with atomic_write(folder / _PAIRS) as draft:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.writelines(f"{json.dumps(row, ensure_ascii=False, default=str)}\n" for row in rows)
        BRIDGING.write(folder / _SUMMARY, summary)
