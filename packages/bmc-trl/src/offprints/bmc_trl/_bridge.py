"""BMC's bridging phase: replace each chosen answer by a small repair of the rejected one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.lm.chat import Reply

from ._asking import answers, recall
from ._checks import STATUSES, edit_of, fault
from ._editors import Editor
from ._request import Request, Row, respaced, with_edit

Verifier = Callable[[Row, str], bool]

STATUS, ORIGINAL = "bridge_status", "original_chosen"
# What a trainer derived from the old answers.
_STALE = (
    "chosen_ids",
    "chosen_marks",
    "rejected_marks",
    "ref_chosen_logps",
    "ref_chosen_token_logps",
)


@dataclass(frozen=True)
class Bridged:
    """Pairs after bridging, how many came to each status, and how many replies the cache held."""

    rows: list[dict[str, Any]]
    counts: dict[str, int]
    cached: int = 0


def bridge_rows(
    rows: Sequence[Row],
    places: Sequence[str],
    editor: Editor,
    *,
    fraction: float,
    verifier: Verifier | None,
    cache: Cache | None,
    seed: int,
    on_progress: Callable[[int, int], object],
) -> Bridged:
    """Bridge sound rows. `places` names each of them in messages."""
    if not 0 <= fraction <= 1:
        raise InputError(f"`fraction` is {fraction}, but it must be between 0 and 1.")
    if STATUS in rows[0]:
        raise InputError(f"{places[0]}: these pairs are already bridged. Start from the originals.")

    bridged = [_settled(row, "skipped") for row in rows]
    askers: dict[Request, list[int]] = {}
    for index in _choose(rows, fraction, seed):
        if request := Request.of(rows[index]):
            askers.setdefault(request, []).append(index)
        else:
            bridged[index] = _settled(rows[index], "unsupported")

    on_progress(0, len(askers))
    known = {request: recall(request, editor, cache) for request in askers}
    with closing(answers(known, editor, cache)) as replies:
        for done, (request, reply) in enumerate(replies, 1):
            for index in askers[request]:
                bridged[index] = _judged(rows[index], places[index], request, reply, verifier)
            on_progress(done, len(askers))
    cached = sum(reply is not None for reply in known.values())
    return Bridged(bridged, _count(row[STATUS] for row in bridged), cached)


def as_pair(row: Row, place: str, *, original: str, corrected: str) -> dict[str, Any]:
    """Rename a correction's columns to those of a pair."""
    is_text = isinstance(row.get(original), str)
    # An answer and its correction begin alike, which would pass for an implicit prompt.
    needed = (original, corrected, "prompt") if is_text else (original, corrected)
    if missing := [name for name in needed if name not in row]:
        names = ", ".join(map(repr, row))
        raise InputError(f"{place}: there is no column {missing[0]!r}, only {names}.")
    before, after = row[original], row[corrected]
    if after is None or (isinstance(after, str) and not after.strip()):
        after = before  # Nobody has corrected it.
    elif is_text and isinstance(after, str):
        after = respaced(after, like=before)
    dropped = (original, corrected, *_STALE)
    rest = {
        ORIGINAL if name == "chosen" else name: row[name] for name in row if name not in dropped
    }
    return {**rest, "chosen": after, "rejected": before}


def real_corrections(pairs: Sequence[Row]) -> Bridged:
    """Leave out the pairs in which nothing was corrected."""
    statuses = ["unchanged" if row["chosen"] == row["rejected"] else "edited" for row in pairs]
    if "edited" not in statuses:
        raise InputError("No correction differs from its original. Check the two columns' names.")
    kept = [dict(row) for row, status in zip(pairs, statuses, strict=True) if status == "edited"]
    return Bridged(kept, _count(statuses))


def _choose(rows: Sequence[Row], fraction: float, seed: int) -> list[int]:
    """Rows are drawn by content, so a larger fraction holds a smaller one, in any order of rows."""
    draws = [content_key(seed, row.get("prompt"), row["chosen"], row["rejected"]) for row in rows]
    return sorted(sorted(range(len(rows)), key=draws.__getitem__)[: round(fraction * len(rows))])


def _judged(
    row: Row, place: str, request: Request, reply: Reply | None, verifier: Verifier | None
) -> dict[str, Any]:
    if reply is None:
        return _settled(row, "error")
    if status := fault(request, reply):
        return _settled(row, status)
    edit = edit_of(request, reply)
    try:
        is_right = verifier is None or verifier(row, edit)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{place}: the verifier raised {cause}") from error
    if not is_right:
        return _settled(row, "wrong")
    return {**_settled(row, "edited"), "chosen": with_edit(row, edit)}


def _settled(row: Row, status: str) -> dict[str, Any]:
    kept = {name: value for name, value in row.items() if name not in _STALE}
    return {**kept, ORIGINAL: row["chosen"], STATUS: status}


def _count(statuses: Iterable[str]) -> dict[str, int]:
    counts = Counter(statuses)
    return {status: counts[status] for status in STATUSES if counts[status]}
