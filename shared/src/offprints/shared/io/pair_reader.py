"""Check a table of preference pairs, and name the rows that cannot be trained on."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from .pairs import (
    Row,
    RowError,
    as_pair,
    is_dialogue,
    needs_template,
    pair_layouts,
    renamed,
    with_prompt,
    without_padding,
)
from .records import iter_records

logger = logging.getLogger(__name__)

ORIGIN = "_origin"  # The column that says where a row came from, such as "pairs.csv, line 3".
_FILE_SUFFIX = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?|gz)$", re.IGNORECASE)


@dataclass(frozen=True)
class PairReader:
    """Brings rows of any shape into TRL's, each with its `ORIGIN`.

    Args:
        chat: Whether texts become conversations. By default they do if any row has a part that only
            a conversation can hold, or if the rows are dialogues and the model `has_template`.
        columns: A user's names for prompt, chosen, rejected, system and tools.
        drop_bad_rows: Leave them out with a warning, instead of raising.
    """

    chat: bool | None = None
    columns: Mapping[str, str] | None = None
    drop_bad_rows: bool = False
    has_template: bool = True

    def rows(self, rows: Sequence[Row], name: str) -> list[dict[str, Any]]:
        """The pairs among these rows. `name` is the place of those that have no `ORIGIN`."""
        blank = dict.fromkeys(column for row in rows for column in row)
        # With all columns in each row, a missing prompt does not pass for an implicit one.
        rows = [{**blank, **row} for row in rows]
        chat, pairs, faults = self.is_chat(rows), [], []
        has_text = [isinstance(row.get("chosen"), str) for row in rows if row.get("chosen")]
        for index, row in enumerate(rows):
            origin = row.get(ORIGIN) or f"{name}, row {index}"
            try:
                is_other = isinstance(row.get("chosen"), list | dict if all(has_text[:1]) else str)
                if is_other and not self.chat:
                    raise RowError("some rows are text and others are lists of messages")
                pairs.append({ORIGIN: origin, **as_pair(renamed(row, self.columns), chat=chat)})
            except RowError as error:
                faults.append(f"{origin}: {error}")
        report_faults(faults, drop=self.drop_bad_rows, has_good_rows=bool(pairs))
        if not pairs:
            raise InputError(f"{name}: there are no rows.")
        is_mixed = len({"prompt" in pair for pair in pairs}) > 1
        return list(map(with_prompt, pairs)) if is_mixed else pairs

    def file(self, path: str | Path) -> list[dict[str, Any]]:
        """The pairs of a file."""
        return self.rows(file_rows(path, self.columns), str(path))

    def is_chat(self, rows: Iterable[Row]) -> bool:
        """Whether these rows become conversations."""
        if self.chat is not None:
            return self.chat
        is_meant = is_dialogue if self.has_template else needs_template
        try:
            return any(is_meant(renamed(row, self.columns)) for row in rows)
        except RowError:  # It is reported with its row.
            return False


def is_file(source: str) -> bool:
    """Whether a source of data is meant as a file, which may be missing."""
    return Path(source).is_file() or (
        not Path(source).is_dir() and bool(_FILE_SUFFIX.search(source))
    )


def has_splits(source: str) -> bool:
    """Whether a source of data is more than one table."""
    return not is_file(source) and not (Path(source) / "state.json").exists()


def file_rows(path: str | Path, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    """All the columns of a file of pairs, and each row's `ORIGIN`."""
    records = iter_records(path, layouts=pair_layouts(columns))
    rows = [{ORIGIN: record.where, **record.fields} for record in records]
    if Path(path).suffix.lower() != ".parquet":
        return rows
    return [{name: without_padding(value) for name, value in row.items()} for row in rows]


def report_faults(faults: list[str], *, drop: bool, has_good_rows: bool = True) -> None:
    """Refuse rows with these faults, each of which begins with its place. `drop` only warns."""
    if faults and not (drop and has_good_rows):
        others = f" Bad rows after it: {len(faults) - 1}." if len(faults) > 1 else ""
        way_out = ", or leave such rows out with `drop_bad_rows` (--drop-bad-rows)"
        raise InputError(f"{faults[0]}.{others} Correct that{way_out if has_good_rows else ''}.")
    if faults:
        logger.warning("Bad rows left out: %d. The first is %s.", len(faults), faults[0])
