"""The ways in which an edit fails, and how each is seen."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rapidfuzz.distance import Levenshtein

from offprints.shared.errors import InputError
from offprints.shared.replies import Reply

from ._request import Request

# What became of a row. With any but the first, it keeps its original pair.
STATUSES = {
    "edited": "the edit is the new chosen answer",
    "skipped": "not in the fraction to edit",
    "unsupported": "the answers differ in more than their last text",
    "error": "the editor failed; a rerun asks again",
    "cut_off": "the reply ran out of tokens",
    "empty": "the reply has no text",
    "unchanged": "the reply is the rejected answer",
    "copied": "the reply is the chosen answer",
    "refusal": "the editor declined",
    "preamble": "the reply has remarks or tags around the answer",
    "too_far": "it is no closer to the rejected answer than the chosen one",
    "wrong": "the verifier turned it down",
}

_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_EDIT_WORDS = r"(?:revis|repair|correct|edit|rewr[io]t|improv|updat|fix)\w*"
_ANSWER_WORDS = "(?:draft|answer|response|version|text)"
_REFUSAL = re.compile(
    r"\A(?:sorry\b|i(?:['’]m| am) (?:sorry|unable|not able)|i (?:can['’]?t|cannot|won['’]t) "
    r"(?:help|assist|do|comply|provide|revise|repair|edit)|as an ai\b)",
    re.IGNORECASE,
)
_REMARKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\A(?:sure|certainly|of course|okay|absolutely)[,.!]",
        rf"\A(?:here(?:['’]s| is| are)|below is)\b[^\n:]{{0,60}}\b(?:{_EDIT_WORDS}|draft)",
        rf"\A[#* ]*(?:the |my )?{_EDIT_WORDS}(?: {_ANSWER_WORDS})?(?: is)?\**[:\n]",
        r"\n[#*( ]*(?:changes(?: made)?|note|explanation)\**:",
        rf"\n[#*( ]*i(?: have|['’]ve)? (?:changed|{_EDIT_WORDS})",
        r"</?(?:task|good_answer|draft|think)>",
        r"\A```",
    )
]
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)


def edit_of(reply: Reply) -> str:
    """The text of a reply, without the thoughts that a reasoning model puts first."""
    return _THOUGHTS.sub("", reply.text).strip()


def fault(request: Request, reply: Reply) -> str | None:
    """The status of a reply that is no use, or None. Wording is judged by English patterns."""
    edit = edit_of(reply)
    if not reply.finished:
        return "cut_off"
    if not edit:
        return "empty"
    if edit.split() == request.rejected.split():
        return "unchanged"
    if edit.split() == request.chosen.split():
        return "copied"

    def is_new(pattern: re.Pattern[str]) -> bool:
        """An answer may well begin with "Sure," or decline, if one of the pair already does."""
        had = pattern.search(request.chosen) or pattern.search(request.rejected)
        return not had and pattern.search(edit) is not None

    if is_new(_REFUSAL):
        return "refusal"
    if any(map(is_new, _REMARKS)):
        return "preamble"
    before, after = (
        Levenshtein.distance(text, request.rejected) for text in (request.chosen, edit)
    )
    return "too_far" if after >= before else None


def same_last_number(row: Mapping[str, Any], edit: str) -> bool:
    """A verifier for maths: the edit's last number must equal the chosen answer's."""
    chosen = row["chosen"] if isinstance(row["chosen"], str) else row["chosen"][-1]["content"]
    if (expected := _last_number(chosen)) is None:
        raise InputError("the chosen answer has no number to compare with. Use another verifier.")
    return _last_number(edit) == expected


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
