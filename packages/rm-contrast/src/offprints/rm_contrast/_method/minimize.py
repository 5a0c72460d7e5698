"""Cut a counterfactual down to the edits that its flip needs."""

from dataclasses import replace
from typing import Any

from offprints.shared.errors import InputError

from .._math.flip import flips
from .._math.word_diff import align, apply, runs, with_whitespace_of
from .rewrite import Rewrite
from .scorer import Scorer


def minimize(reward: Any, counterfactual: Rewrite, *, by_word: bool = True) -> Rewrite:
    """Undo a counterfactual's edits one at a time, for as long as the flip holds.

    No edit of the result can be undone alone, though a smaller set may exist. It takes one or two
    scores for each changed word, and no rewriter.

    Args:
        reward: The reward that it was found with, in any form that `explain` takes.
        counterfactual: One of an explanation's.
        by_word: After whole runs of changed words, try single words too. The result is smaller,
            and less often grammatical.
    """
    if not counterfactual.flipped:
        raise InputError(
            f"This rewrite's status is {counterfactual.status!r}. Give one that flips."
        )
    scorer, best = Scorer(reward), counterfactual
    prompt, steps = best.preference.prompt, align(best.original, best.text)

    def attempt(text: str) -> Rewrite | None:
        (new,) = scorer([(prompt, text)])
        if not flips(best.side, new.score, best.rival_score):
            return None
        return replace(best, text=text, score=new.score, truncated=new.truncated)

    if attempt(best.text) is None:
        raise InputError("This rewrite does not flip under this reward. Give the one it came from.")

    phrases = [set(positions) for changed, positions in runs(steps) if changed]
    edits: set[int] = set().union(*phrases)
    undone: set[int] = set()
    for pieces in (phrases, [{position} for position in sorted(edits)] if by_word else []):
        has_shrunk = True
        while has_shrunk:  # Undoing one piece can free another that was tried before it.
            has_shrunk = False
            for piece in pieces:
                if piece <= undone or undone | piece == edits:
                    continue
                text = apply(steps, undone | piece)
                if text and (smaller := attempt(with_whitespace_of(text, best.original))):
                    best, undone, has_shrunk = smaller, undone | piece, True
    return best
