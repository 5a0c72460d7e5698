"""ANLS, DocVQA's measure of how close an answer is to the right one."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from offprints.shared.errors import InputError


def anls(prediction: str, references: Sequence[str]) -> float:
    r"""DocVQA's normalised Levenshtein similarity, to the nearest reference.

    $$ \max_r \; 1 - \frac{d(p, r)}{\max(|p|, |r|)} $$

    Case and outer spaces do not count. A value under 0.5, or an empty prediction, scores 0.
    """
    if isinstance(references, str) or len(references) == 0:
        raise InputError(f"`references` is {references!r:.40}. Give a list of one or more strings.")
    if not (text := _normalise(prediction)):
        return 0.0
    best = max(
        Levenshtein.normalized_similarity(text, _normalise(reference)) for reference in references
    )
    return best if best >= 0.5 else 0.0


def is_too_long_to_match(prefix: str, references: Sequence[str]) -> bool:
    """Whether every answer with this prefix has an ANLS of 0, so that decoding may stop.

    Beyond twice a reference's length, over half of the characters must be deleted.
    """
    whole = prefix.rstrip("\ufffd")  # The bytes of a character that is not finished.
    return len(_normalise(whole)) > 2 * max(len(_normalise(reference)) for reference in references)


def _normalise(text: str) -> str:
    return text.strip().lower()
