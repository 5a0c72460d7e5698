"""How many edge flips the label and the explanation are certain to survive.

A flip adds or deletes one edge. It changes one hybrid subgraph, which may then predict and vote as
the attacker likes. A rival is a node pair outside the explanation, which might gain enough votes to
enter it.
"""

from typing import Any, Literal

import numpy as np

from offprints.shared.errors import InputError

from .partition import BoolArray, IntArray
from .votes import top_edges

Attacker = Literal["any", "keeps-explanation"]
Bound = Literal["pairwise", "paper"]

_NEVER = 2**31  # The cost in flips of what no number of flips can do.
_BLOCK = 2**21  # Rivals are handled in blocks, so that no matrix has many more entries than this.


def label_radius(class_votes: Any) -> int:
    r"""The most flips that cannot change the voted label $y$. A tie goes to the smaller class.

    $$ M_f = \min_{c \ne y} \left\lfloor \frac{n_y - n_c - [c < y]}{2} \right\rfloor $$

    Args:
        class_votes: $n_c$: one count for each class, those without votes included. A list, an
            array or a tensor.
    """
    counts = np.asarray(class_votes.tolist() if hasattr(class_votes, "tolist") else class_votes)
    usable = counts.ndim == 1 and counts.size > 1 and counts.dtype.kind in "iuf"
    if usable and counts.dtype.kind == "f" and np.isfinite(counts).all():
        # Shares times the groups are whole only up to rounding. The shares themselves sum to 1.
        usable = np.allclose(counts, counts.round(), rtol=1e-6, atol=0) and counts.sum() > 1.5
        counts = counts.round() if usable else counts
    if not usable or not (np.isfinite(counts) & (counts >= 0)).all():
        raise InputError(
            f"`class_votes` is {counts.tolist()!r:.60}. Give one graph's whole counts, one for "
            "each of at least two classes, such as a row of `VotingClassifier.class_votes`."
        )
    counts = counts.astype(np.int64)
    label = counts.argmax()
    leads = counts[label] - counts - (np.arange(counts.size) < label)
    return int(np.delete(leads, label).min() // 2)


def explanation_radii(
    votes: BoolArray,
    edges: IntArray,
    *,
    could_hold: BoolArray,
    touchable: BoolArray,
    k: int,
    limit: int,
    attacker: Attacker,
    bound: Bound,
) -> tuple[int, ...]:
    r"""For each $\lambda$, the most flips $M_\lambda$ that leave $\lambda$ explanation edges.

    To leave fewer, the attacker must remove $|K| - \lambda + 1$ edges of the explanation $K$. It
    deletes $d$ of them, and each of the others must be passed by $k - \lambda + 1$ rivals. Of
    those, at most $M - d$ are edges that it added.

    Args:
        votes: $B$, shape `(hybrids, pairs)`.
        edges: The graph's pairs, sorted.
        could_hold: The pairs for which each hybrid could come to vote, shaped like `votes`.
        touchable: The hybrids that some flip changes.
        k: The size of an explanation. $K$ is smaller if the graph has fewer edges.
        limit: $M_f$, beyond which the label, and so all votes, may change.
        attacker: With "keeps-explanation", the paper's, $d = 0$.
        bound: "paper" lets each flip swing two votes. "pairwise" asks which hybrids can.
    """
    size = min(k, len(edges))
    if size == 0:
        return ()
    real, added = _passing_rivals(votes, edges, could_hold, touchable, k, limit, bound)
    flips = np.arange(limit + 1)[:, None, None]
    deleted = np.arange(min(limit, size) + 1 if attacker == "any" else 1)[:, None]
    kept = np.arange(1, size + 1)
    # The axes are (flips, deleted, edge), the edge with the most rivals first.
    rivals = -np.sort(-(real[:, None] + np.minimum(added[:, None], flips - deleted)), axis=2)
    to_evict = size - kept + 1 - deleted
    rivals_of_last = np.take_along_axis(rivals, np.maximum(to_evict - 1, 0)[None], axis=2)
    lost = (deleted <= flips) & ((to_evict <= 0) | (rivals_of_last >= k - kept + 1))
    safe = np.logical_and.accumulate(~lost.any(axis=1), axis=0)
    return tuple((safe.sum(axis=0) - 1).tolist())


def _passing_rivals(
    votes: BoolArray,
    edges: IntArray,
    could_hold: BoolArray,
    touchable: BoolArray,
    k: int,
    limit: int,
    bound: Bound,
) -> IntArray:
    """How many other edges, and how many non-edges, M flips can lift past each edge of K.

    Returns:
        Shape `(2, limit + 1, edges of K)`.
    """
    totals = votes.sum(axis=0)
    chosen = top_edges(totals, edges, k)
    absent, outside = np.ones((2, len(totals)), dtype=bool)
    absent[edges] = outside[chosen] = False
    can_lower = votes[:, chosen].T & touchable
    counts = np.zeros((2, limit + 2, len(chosen)), dtype=np.int64)
    blocks = 1 + len(totals) * max(len(chosen), len(votes)) // _BLOCK
    for rivals in np.array_split(np.flatnonzero(outside), blocks):
        swing = totals[chosen, None] - totals[rivals] + (chosen[:, None] < rivals)
        if bound == "paper":
            cost = _two_votes_a_flip(swing)
        else:
            can_raise = could_hold[:, rivals] & ~votes[:, rivals] & touchable[:, None]
            cost = _flips_to_swing(swing, can_lower, can_raise)
        cell = (absent[rivals], np.minimum(cost, limit + 1), np.arange(len(chosen))[:, None])
        cells = np.ravel_multi_index(cell, counts.shape).ravel()
        counts += np.bincount(cells, minlength=counts.size).reshape(counts.shape)
    return counts.cumsum(axis=1)[:, :-1]


def _two_votes_a_flip(swing: IntArray) -> IntArray:
    """The paper's bound on the flips that close a gap of `swing` votes: each moves it by two."""
    return np.maximum(swing + 1, 0) // 2


def _flips_to_swing(swing: IntArray, can_lower: BoolArray, can_raise: BoolArray) -> IntArray:
    """The flips by which a rival passes an edge of K, shape `(edges of K, rivals)`.

    A hybrid swings two votes only if it can both take one from the edge and give one to the rival.
    """
    both = (can_lower.astype(np.float32) @ can_raise.astype(np.float32)).astype(np.int64)
    at_most = can_lower.sum(axis=1, keepdims=True) + can_raise.sum(axis=0)
    return np.where(swing > at_most, _NEVER, np.maximum(_two_votes_a_flip(swing), swing - both))
