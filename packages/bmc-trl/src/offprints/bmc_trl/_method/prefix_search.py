"""Repair wrong answers with a verifier alone: keep the longest start that can still end well."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from rapidfuzz.distance import Levenshtein

# For each (index of a draft, start that is kept): the samples with that start that are right.
Completer = Callable[[list[tuple[int, str]]], list[list[str]]]

_STEP_END = re.compile(r"(?<=[.?!])\s+|\s*\n\s*|(?<=[。？！])(?=.)")
_WORD_END = re.compile(r"\s+")


def cut_points(draft: str) -> list[int]:
    """Where a draft may be cut: after each sentence or line, or if it has only one, each word."""
    ends = list(_STEP_END.finditer(draft)) or list(_WORD_END.finditer(draft))
    return [end.start() for end in ends]


def repair_all(drafts: Sequence[str], complete: Completer, samples: int) -> list[str | None]:
    """Each draft's repair, or None if no sample is right.

    A start without the error ends well at least as often as a fresh answer does, and one with it
    only by luck. So the last cut before the error is found by bisection, for all drafts at once.
    """
    found = complete([(index, "") for index in range(len(drafts))])
    needed = [max(len(right), min(2, samples)) for right in found]
    open_cuts = [cut_points(draft) for draft in drafts]
    while middles := {index: len(cuts) // 2 for index, cuts in enumerate(open_cuts) if cuts}:
        starts = [(index, drafts[index][: open_cuts[index][at]]) for index, at in middles.items()]
        for (index, middle), right in zip(middles.items(), complete(starts), strict=True):
            if len(right) >= needed[index]:
                found[index], open_cuts[index] = right, open_cuts[index][middle + 1 :]
            else:
                open_cuts[index] = open_cuts[index][:middle]
    return [
        min(right, key=partial(Levenshtein.distance, draft), default=None)
        for draft, right in zip(drafts, found, strict=True)
    ]
