"""BMC's bridging phase: replace each chosen answer by a small repair of the rejected one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from offprints.shared.errors import InputError, first_line
from offprints.shared.io.cache import Cache, content_key
from offprints.shared.io.pairs import CONVERSATION_COLUMNS, QUERY_COLUMNS, as_pair
from offprints.shared.lm.chat import Reply, too_many_problems
from offprints.shared.validate import check_float

from .edit_checks import STATUSES, edit_text, failure_status
from .replies import Editor, collect_replies
from .reply_store import open_store
from .request import Request, Row, match_outer_spaces, with_edit

Verifier = Callable[[Row, str], bool]

STATUS, ORIGINAL = "bridge_status", "original_chosen"
# Columns that a trainer computed from the answers. They are dropped, as an edit outdates them.
_DERIVED_COLUMNS = (
    "chosen_ids",
    "chosen_marks",
    "rejected_marks",
    "ref_chosen_logps",
    "ref_chosen_token_logps",
)


@dataclass(frozen=True)
class Bridged:
    """The pairs after bridging, and their count by status.

    Attributes:
        cached: How many replies came from the cache.
        problems: By kind, how many of a model's replies were no answer.
        failure: Why the job has failed, if those are too many.
    """

    rows: list[dict[str, Any]]
    counts: dict[str, int]
    cached: int = 0
    problems: dict[str, int] = field(default_factory=dict)
    failure: str | None = None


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
    """Bridge rows whose answers are in `chosen` and `rejected`. `places` are their locations."""
    check_float("fraction", fraction, least=0, most=1)
    if STATUS in rows[0]:
        raise InputError(f"{places[0]}: these pairs are already bridged. Start from the originals.")

    bridged = [_with_status(row, "skipped") for row in rows]
    rows_by_request: dict[Request, list[int]] = {}
    for index in _sample_rows(rows, fraction, seed):
        row, place = rows[index], places[index]
        request = Request.of(row, place, row_key=_row_key(row) if editor.is_search else "")
        if request is None:
            bridged[index] = _with_status(row, "unsupported")
        elif editor.is_search and passes(verifier, row, place, request.rejected):
            bridged[index] = _with_status(row, "not_wrong")
        else:
            rows_by_request.setdefault(request, []).append(index)

    problems: Counter[str] = Counter()
    on_progress(0, len(rows_by_request))
    with open_store(cache, editor.identify, editor.max_new_tokens, list(rows_by_request)) as store:
        known = {request: store.get(request) for request in rows_by_request}
        with closing(collect_replies(known, editor, store)) as replies:
            for done, (request, reply) in enumerate(replies, 1):
                store.has_errors |= reply is None
                if editor.chat and reply and reply.problem:  # A function may give a row up.
                    problems[reply.problem] += 1
                for index in rows_by_request[request]:
                    row, place = rows[index], places[index]
                    bridged[index] = _apply_reply(
                        row, place, request, reply, verifier, is_sample=editor.is_search
                    )
                    if editor.is_search and bridged[index][STATUS] == "unchanged":
                        bridged[index][STATUS] = "wrong"  # No sample has passed.
                on_progress(done, len(rows_by_request))
        failure = too_many_problems(problems, len(rows_by_request))
        store.has_errors |= failure is not None
    cached = sum(reply is not None for reply in known.values())
    counts = _count_statuses(row[STATUS] for row in bridged)
    return Bridged(bridged, counts, cached, dict(problems), failure)


def passes(verifier: Verifier | None, row: Row, place: str, answer: str) -> bool:
    """Whether the verifier, if there is one, accepts an answer."""
    try:
        return verifier is None or bool(verifier(row, answer))
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{place}: the verifier raised {cause}") from error


def correction_to_pair(row: Row, place: str, *, original: str, corrected: str) -> dict[str, Any]:
    """Rename a correction's columns to those of a pair."""
    is_text = isinstance(row.get(original), str)
    # Text needs a prompt column, or the start that both answers share would be taken for one.
    has_prompt = any(name in row for name in (*QUERY_COLUMNS, *CONVERSATION_COLUMNS))
    needed = (original, corrected, *(["prompt"] if is_text and not has_prompt else []))
    if missing := [name for name in needed if name not in row]:
        names = ", ".join(map(repr, row))
        raise InputError(f"{place}: there is no column {missing[0]!r}, only {names}.")
    before, after = row[original], row[corrected]
    if after is None or (isinstance(after, str) and not after.strip()):
        after = before  # Nobody has corrected it.
    elif is_text and isinstance(after, str):
        after = match_outer_spaces(after, like=before)
    dropped = (original, corrected, *_DERIVED_COLUMNS)
    rest = {
        ORIGINAL if name == "chosen" else name: row[name] for name in row if name not in dropped
    }
    return {**rest, "chosen": after, "rejected": before}


def correction_places(places: Sequence[str], *, original: str, corrected: str) -> list[str]:
    """The rows' locations for errors about their pairs, whose columns have been renamed."""
    note = f"(with {corrected!r} as 'chosen' and {original!r} as 'rejected')"
    return [f"{place} {note}" for place in places]


def drop_unchanged(pairs: Sequence[Row]) -> Bridged:
    """Leave out the pairs in which nothing was corrected."""
    statuses = ["unchanged" if row["chosen"] == row["rejected"] else "edited" for row in pairs]
    if "edited" not in statuses:
        raise InputError("No correction differs from its original. Check the two columns' names.")
    kept = [dict(row) for row, status in zip(pairs, statuses, strict=True) if status == "edited"]
    return Bridged(kept, _count_statuses(statuses))


def _sample_rows(rows: Sequence[Row], fraction: float, seed: int) -> list[int]:
    """The indices of the rows to edit.

    Rows are ranked by a hash of their text. So the sample does not depend on their order, and that
    of a larger fraction includes that of a smaller one.
    """
    if fraction == 1:
        return list(range(len(rows)))
    pairs = map(as_pair, rows)
    draws = [content_key(seed, p.get("prompt"), p["chosen"], p["rejected"]) for p in pairs]
    return sorted(sorted(range(len(rows)), key=draws.__getitem__)[: round(fraction * len(rows))])


def _row_key(row: Row) -> str:
    return content_key(repr(row))  # Other columns may hold what JSON cannot.


def _apply_reply(
    row: Row,
    place: str,
    request: Request,
    reply: Reply | None,
    verifier: Verifier | None,
    *,
    is_sample: bool,
) -> dict[str, Any]:
    """The row with the edit as its chosen answer, or else with the status of the failed check."""
    if reply is None:
        return _with_status(row, "error")
    if status := failure_status(request, reply, is_sample=is_sample):
        return _with_status(row, status)
    edit = edit_text(request, reply)
    if not passes(verifier, row, place, edit):
        return _with_status(row, "wrong")
    return {**_with_status(row, "edited"), "chosen": with_edit(row, edit)}


def _with_status(row: Row, status: str) -> dict[str, Any]:
    kept = {name: value for name, value in row.items() if name not in _DERIVED_COLUMNS}
    return {**kept, ORIGINAL: row["chosen"], STATUS: status}


def _count_statuses(statuses: Iterable[str]) -> dict[str, int]:
    counts = Counter(statuses)
    return {status: counts[status] for status in STATUSES if counts[status]}
