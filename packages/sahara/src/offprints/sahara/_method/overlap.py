"""Whether two scans find the same heads."""

from dataclasses import dataclass

from scipy import stats

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_int

from .._math.types import Head, Score
from .result import Scan


@public
@dataclass(frozen=True)
class Overlap:
    """Two scans' top heads, compared.

    Attributes:
        top: How many of each were taken, $k$ of $n$.
        shared: Those in both, in the first scan's order.
        jaccard: Their number over that of the heads in either.
        expected: How many two random sets would share: $k^2 / n$.
        p_value: The chance that random sets share as many or more, from the hypergeometric tail.
        rank_correlation: Spearman's, over all heads. None if a scan scores them all alike.
    """

    top: int
    shared: tuple[Head, ...]
    jaccard: float
    expected: float
    p_value: float
    rank_correlation: float | None


def overlap(first: Scan, second: Scan, *, top: int = 10, score: Score = "kl") -> Overlap:
    """Compare two ablations of one model, or two fine-tunes of one base.

    Models that were trained apart number their heads in unrelated ways, and overlap by chance.
    """
    if (first.shape, first.heads) != (second.shape, second.heads):
        sizes = [
            f"{len(scan.heads)} of {scan.shape[0]} × {scan.shape[1]}" for scan in (first, second)
        ]
        raise InputError(
            f"The scans cover different heads, {sizes[0]} and {sizes[1]}. Scan the same layers of "
            "models with one architecture."
        )
    total = len(first.heads)
    check_int("top", top, below=total + 1)
    others = set(second.top(top, score))
    shared = tuple(head for head in first.top(top, score) if head in others)
    scores = [list(scan.scores(score).values()) for scan in (first, second)]
    if any(_ties_at(scan, top, score) for scan in (first, second)):
        raise InputError(
            f"Heads {top} and {top + 1} of a scan tie, so it has no top {top}. Choose another "
            "`top`, or scan with an ablation that moves the model."
        )
    both_vary = all(len(set(values)) > 1 for values in scores)
    return Overlap(
        top=top,
        shared=shared,
        jaccard=len(shared) / (2 * top - len(shared)),
        expected=top**2 / total,
        p_value=float(stats.hypergeom.sf(len(shared) - 1, total, top, top)),
        rank_correlation=float(stats.spearmanr(*scores).statistic) if both_vary else None,
    )


def _ties_at(scan: Scan, top: int, score: Score) -> bool:
    """Whether only their numbers order the heads at the cut, which two scans would then share."""
    scores = scan.scores(score)
    tiebreak = scan.scores() if score == "appearances" else scores
    at_cut = [(scores[head], tiebreak[head]) for head in scan.top(top + 1, score)[top - 1 :]]
    return len(at_cut) > len(set(at_cut))
