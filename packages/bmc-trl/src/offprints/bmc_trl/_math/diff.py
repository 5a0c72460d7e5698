"""Which tokens differ between two answers."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from operator import index
from typing import Literal

from rapidfuzz.distance import Levenshtein

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice

Aligner = Literal["levenshtein", "difflib"]


def diff_masks(
    chosen_ids: Sequence[int], rejected_ids: Sequence[int], *, aligner: Aligner = "levenshtein"
) -> tuple[list[bool], list[bool]]:
    """Mark the tokens that the shortest edit of the rejected answer into the chosen one touches.

    Insertions are marked on the chosen side, deletions on the rejected side, and substitutions on
    both. The unmarked tokens of the two sides form the same sequence.

    Among equally short edits, the common prefix is never marked, and nor is the common suffix of
    what is left. Between them the edit is traced from the end, preferring a deletion, then a
    substitution, then an insertion, then a match. Past about 2,000 tokens rapidfuzz splits the
    problem in two, and may break ties otherwise, but always alike for the same pair.

    Args:
        chosen_ids: The chosen answer's tokens, without prompt or padding.
        rejected_ids: The rejected answer's.
        aligner: `"levenshtein"` is the paper's. `"difflib"`, which the authors' runs used, matches
            the longest common blocks first, and its edits need not be the shortest.

    Returns:
        The chosen mask and the rejected mask, each as long as its answer.
    """
    check_choice("aligner", aligner, Aligner)
    chosen, rejected = _integers(chosen_ids), _integers(rejected_ids)
    if aligner == "levenshtein":
        blocks = Levenshtein.opcodes(rejected, chosen).as_list()
    else:
        blocks = SequenceMatcher(None, rejected, chosen).get_opcodes()

    chosen_mask: list[bool] = []
    rejected_mask: list[bool] = []
    for kind, rejected_start, rejected_end, chosen_start, chosen_end in blocks:
        differs = kind != "equal"
        chosen_mask += [differs] * (chosen_end - chosen_start)
        rejected_mask += [differs] * (rejected_end - rejected_start)
    return chosen_mask, rejected_mask


def _integers(ids: Sequence[int]) -> list[int]:
    # The elements of a tensor hash by identity, so that no two would ever match.
    try:
        return list(map(index, ids))
    except TypeError:
        raise InputError(
            f"Found {ids!r:.40}, where one answer's token ids belong. Give a flat list of integers."
        ) from None
