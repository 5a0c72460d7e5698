"""Clean a rewriter's reply, and tell whether it is a valid rewrite."""

import re
from collections import Counter
from collections.abc import Sequence

from offprints.shared.lm.chat import reads_as_refusal, split_reasoning, too_many_problems

from .._math.word_diff import with_whitespace_of, word_distance
from .request import Draft, Request

FAULTS = {
    "copy": "the same words as the original",
    "empty": "no text",
    "refusal": "the rewriter declined",
    "cut_off": "the rewriter ran out of tokens",
    "unanswered": "the request was too long or was filtered, or the model ended before any answer",
    "echo": "it repeats the instruction, the prompt or the other response",
    "unverified": "the verifier turned it down",
    "unseen": "the edit lies beyond what the reward model reads",
    "missing": "not in the bank",
}
_NO_ANSWER = ("cut_off", "unanswered", "missing")  # A bank keeps no reply that failed.

_EDITED = r"(?:rewr[io]t|revis|modif|edit|improv|updat|rephras|reword)\w*"
_TEXT = "(?:response|answer|version|text|sentence)"
_ASSENT = r"(?:(?:sure|certainly|of course|okay|absolutely)\b[^\n:]{0,20}?[,.!]\s*)?"
# Each is cut from a reply, unless the original has it too.
_REMARKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"\A{_ASSENT}(?:here(?:['’]s| is)|below is)\b[^\n:]{{0,60}}"
        rf"\b(?:{_EDITED}|{_TEXT})[^\n:]{{0,80}}:\**",
        rf"\A[#* ]*(?:the )?(?:{_EDITED}(?: {_TEXT})?|(?:new )?(?:response|text))(?: is)?\**:\**",
        rf"(?s)\n\s*\n[#*( ]*(?:changes made\**:|(?:note\**: )?i(?: have|['’]ve)? {_EDITED}).*\Z",
    )
]
_WRAPPERS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"<response>(.*)</response>",
        r"```(?:text|markdown)?\n((?:(?!```).)*)```",
        r'"""(.*)"""',
        r'"((?:[^"]|(?<=\s)"[^"\s][^"]*")*)"',  # Not `"Yes," he said, "no."`
        r"“((?:[^“”]|“[^“”]*”)*)”",
    )
]


def too_many_unanswered(statuses: Sequence[str]) -> str | None:
    """Why a result with rewrites of these statuses is undecided, or None."""
    lost = Counter(status for status in statuses if status in _NO_ANSWER)
    return too_many_problems(lost, len(statuses))


def cleaned(text: str, original: str) -> str:
    """A reply without the rewriter's thoughts, remarks and quotation marks."""
    text, bare = text.strip(), original.strip()
    if split_reasoning(bare)[1] == bare:
        text = split_reasoning(text)[1]
    for remark in _REMARKS:
        if not remark.search(bare):
            text = remark.sub("", text, count=1).strip()
    for wrapper in _WRAPPERS:
        if (match := wrapper.fullmatch(text)) and not wrapper.fullmatch(bare):
            text = match[1].strip()
    return with_whitespace_of(text, original) if text else ""


def checked(request: Request, draft: Draft) -> Draft:
    """The cleaned text, with its fault if it has one. Wording is judged by English patterns."""
    if draft.verbatim:
        is_copy = draft.text == request.response
        return Draft(draft.text, "empty" if not draft.text.strip() else "copy" if is_copy else None)
    text = cleaned(draft.text, request.response)
    return Draft(text, draft.fault or _fault(request, text))


def _fault(request: Request, text: str) -> str | None:
    if not text:
        return "empty"
    if text.split() == request.response.split():
        return "copy"
    may_decline = request.definition.may_decline and request.side == "rejected"
    declines = reads_as_refusal(text) and not reads_as_refusal(request.response)
    # An apology in front of the old answer is an edit, not a refusal.
    is_new = request.response.strip() not in text and word_distance(request.response, text) > 0.5
    return "refusal" if declines and is_new and not may_decline else None
