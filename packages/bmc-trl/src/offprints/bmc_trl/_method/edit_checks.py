"""Checks of an editor's reply, and the status that a row gets for each kind of failure."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from rapidfuzz.distance import Levenshtein

from offprints.shared.lm.chat import Reply, reads_as_refusal, split_reasoning

from .request import Request

# The values of `bridge_status`. With any but "edited", a row keeps its original pair.
STATUSES = {
    "edited": "the edit is the new chosen answer",
    "skipped": "not in the fraction to edit",
    "unsupported": "the answers differ in more than their last text",
    "not_wrong": "the verifier passes the rejected answer",
    "error": "the editor failed; a rerun asks again",
    "cut_off": "the reply ran out of tokens",
    "too_long": "the request is too long for the editor",
    "empty": "the reply has no text",
    "unchanged": "the reply is the rejected answer",
    "copied": "the reply is the chosen answer",
    "refusal": "the editor declined",
    "preamble": "the reply has remarks or tags around the answer",
    "too_far": "the reply keeps too little of the rejected answer",
    "wrong": "the verifier turned it down",
}

_ENDINGS = {
    "cut off": "cut_off",
    "refused": "refusal",
    "rejected": "too_long",
    "truncated": "too_long",
}
# An edit must have this share of its words in common with a draft of at least so many words.
_LEAST_KEPT, _SHORT_DRAFT = 0.15, 8
_EDIT_WORDS = r"(?:revis|repair|correct|edit|rewr[io]t|improv|updat|fix)\w*"
_ANSWER_WORDS = "(?:draft|answer|response|version|text)"
_REMARKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\A(?:sure|certainly|of course|okay|absolutely)[,.!]",
        r"\A(?:sorry|i apologi[sz]e|i(?:['’]m| am) sorry)\b",
        rf"\A(?:here(?:['’]s| is| are)|below is)\b[^\n:]{{0,60}}\b(?:{_EDIT_WORDS}|draft)",
        rf"\A[#* ]*(?:the |my )?{_EDIT_WORDS}(?: {_ANSWER_WORDS})?(?: is)?\**[:\n]",
        r"\n[#*( ]*(?:changes(?: made)?|note|explanation)\**:",
        rf"\n[#*( ]*i(?: have|['’]ve)? (?:changed|{_EDIT_WORDS})",
        r"\A[#* ]*(?:draft|answer)\**:",
        r"\A[^\n]{0,80}:\**[ \t]*\n",
        r"\blet me know\b|\bno (?:further )?(?:changes|edits)\b|\balready correct\b",
        r"</?(?:task|good_answer|draft|think)>",
        r"\A<\w[\w -]*>",
        r'(?s)\A["“].*["”]\Z',
        r"\A```",
    )
]
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_NUMBER = re.compile(rf"((?<![\w)])[-−][$€£]?)?({_DIGITS})(?:/([1-9]\d*))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def edit_text(request: Request, reply: Reply) -> str:
    """The text of a reply, without its reasoning, unless the pair's answers have one."""
    return (reply.text if request.has_thought else split_reasoning(reply.text)[1]).strip()


def failure_status(request: Request, reply: Reply, *, is_sample: bool = False) -> str | None:
    """The status of an unusable reply, or None. Refusals and remarks are found in English only.

    A sample continues the answer and was given no instruction to remark on.
    """
    edit = edit_text(request, reply)
    if not reply.finished:
        return _ENDINGS[reply.ending]
    if not edit:
        return "empty"
    words, draft_words = edit.split(), request.rejected.split()
    if words == draft_words:
        return "unchanged"
    if words == request.chosen.split():
        return "copied"

    def is_new(finds: Callable[[str], object]) -> bool:
        """An answer may well begin with "Sure," or decline, if one of the pair already does."""
        return bool(finds(edit)) and not (finds(request.chosen) or finds(request.rejected))

    if is_new(reads_as_refusal):
        return "refusal"
    if not is_sample and any(is_new(remark.search) for remark in _REMARKS):
        return "preamble"
    distance = Levenshtein.distance(edit, request.rejected)
    if Levenshtein.distance(request.chosen, request.rejected, score_cutoff=distance) <= distance:
        return "too_far"
    # Beside a long chosen answer, any short text would pass that test.
    kept = Levenshtein.normalized_similarity(words, draft_words)
    return "too_far" if len(draft_words) >= _SHORT_DRAFT and kept < _LEAST_KEPT else None


def same_last_number(row: Mapping[str, Any], edit: str) -> bool:
    """A verifier for maths: the chosen answer has a last number, and the edit's equals it."""
    chosen = row["chosen"] if isinstance(row["chosen"], str) else row["chosen"][-1]["content"]
    expected = _last_number(chosen)
    return expected is not None and _last_number(edit) == expected


def _last_number(text: str) -> Fraction | None:
    if not (numbers := _NUMBER.findall(_LATEX_FRACTION.sub(r"\1/\2", text))):
        return None
    minus, digits, divisor = numbers[-1]
    return Fraction(digits.replace(",", "")) / int(divisor or 1) * (-1 if minus else 1)
