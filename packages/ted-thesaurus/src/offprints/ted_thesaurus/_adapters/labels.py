"""People's labels in files. A label counts only if all who gave one agree."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, read_records
from offprints.shared.io.spreadsheet import as_text
from offprints.shared.validate import check_counts, check_limit

from .phrases import Pair, normalize_phrase, phrase_key
from .sizes import MOST_VOTES

WORDS = {+1: "expected", 0: "unsure", -1: "unexpected"}
HEADER = "asked,observed,label\n"

_MEANINGS = {word: label for label, word in WORDS.items()} | {
    **dict.fromkeys(("1", "yes", "true"), +1),
    **dict.fromkeys(("0", "?"), 0),
    **dict.fromkeys(("-1", "no", "false"), -1),
}


def read_labels(*paths: Path | str, min_votes: int = 1) -> dict[Pair, int]:
    """Read tables with the columns `asked`, `observed` and `label`.

    A label is expected, yes or 1; unexpected, no or -1; or unsure or 0. An empty cell is no vote.
    Each row, each file and each further column like `label_2` is another vote. A pair gets 0
    unless all its votes agree.

    Args:
        paths: CSV, TSV, JSON or JSON Lines files.
        min_votes: A pair with fewer is left out. The paper has 3.
    """
    check_counts(min_votes=min_votes)
    check_limit("`min_votes`", min_votes, MOST_VOTES)
    votes, spelling = defaultdict(list), {}
    for path in dict.fromkeys(Path(path).resolve() for path in paths):
        for record in read_records(path, required=("asked", "observed")):
            phrases = _phrase(record, "asked"), _phrase(record, "observed")
            asked, observed = (
                spelling.setdefault(phrase_key(phrase), phrase) for phrase in phrases
            )
            votes[asked, observed] += _votes(record)
    counted = {pair: cast for pair, cast in votes.items() if len(cast) >= min_votes}
    return {pair: cast[0] if len(set(cast)) == 1 else 0 for pair, cast in counted.items()}


def label_rows(labels: Mapping[Pair, int | None]) -> str:
    """The lines that follow `HEADER`. None leaves the label for someone to fill in."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [*map(as_text, pair), "" if label is None else WORDS[label]]
        for pair, label in labels.items()
    )
    return text.getvalue()


def _phrase(record: Record, column: str) -> str:
    phrase = record.fields[column]
    if not isinstance(phrase, str) or not phrase.strip():
        raise InputError(f"{record.where}: {column} is {phrase!r:.40}. Give a phrase.")
    return normalize_phrase(phrase[1:] if as_text(phrase[1:]) == phrase else phrase)


def _votes(record: Record) -> list[int]:
    cells = {
        name: cell
        for name, cell in record.fields.items()
        if re.fullmatch(r"label(_?\d+|_[a-z])?", name)
    }
    if not cells:
        raise InputError(f"{record.where}: there is no column 'label'. Add or rename it.")
    votes = []
    for name, cell in cells.items():
        text = phrase_key("" if cell is None else str(cell)).replace("−", "-")
        if text := re.sub(r"^\+(?=\d)|(?<=\d)([.,]0+)?(e\+?0+)?$", "", text):
            if text not in _MEANINGS:
                raise InputError(
                    f"{record.where}: {name} is {cell!r:.40}. Use expected (1), unexpected (-1) or "
                    "unsure (0), or leave it empty."
                )
            votes.append(_MEANINGS[text])
    return votes
