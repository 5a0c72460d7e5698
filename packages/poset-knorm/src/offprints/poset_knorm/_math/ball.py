r"""The poset ball $K$: its norm, its simplices, and the noise in the cone over one of them.

$K$ is the convex hull of $\pm(1, x)$ over all records $x$. The 1 is the root, which counts records.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .order import Order, Simplex


def norm(order: Order, points: NDArray, root: NDArray | None = None) -> NDArray:
    r"""The norm of each point, in time linear in the Hasse diagram.

    $$ \|(z_0, y)\|_K = F + G + |z_0 - F + G| $$

    Here $y = f - g$ for the least $f, g \ge 0$ that rise along the order, and $F$ and $G$ are their
    largest values.

    Args:
        order: The poset.
        points: The $y$, shape `(size, n)`.
        root: The $z_0$, shape `(size,)`. Without it, the norm is the least over all $z_0$.
    """
    rise, fall, _ = _rising_parts(order, points)
    most_rise, most_fall = rise.max(axis=0), fall.max(axis=0)
    return most_rise + most_fall + (0 if root is None else np.abs(root - most_rise + most_fall))


def simplices_of(order: Order, points: NDArray) -> list[Simplex]:
    """The simplex in whose cone each point lies. `points` has the shape `(size, n)`."""
    rise, fall, excess = _rising_parts(order, points)
    upward = np.array(order.upward)  # A stable sort from this order breaks ties validly.
    ranked = upward[np.argsort(np.where(excess > 0, rise, fall)[upward], axis=0, kind="stable")]
    return [
        ([v for v in ranks if in_a[v]], [v for v in ranks if not in_a[v]])
        for ranks, in_a in zip(ranked.T.tolist(), (excess > 0).T.tolist(), strict=True)
    ]


def _rising_parts(order: Order, points: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """f, g, and what each y exceeds the elements below it by. All have the shape `(n, size)`."""
    rise, fall, excess = np.zeros((3, len(order), len(points)))
    for element in order.upward:
        lowers = list(order.covered[element])
        under_rise, under_fall = rise[lowers].max(0, initial=0), fall[lowers].max(0, initial=0)
        excess[element] = points[:, element] - under_rise + under_fall
        rise[element] = under_rise + np.maximum(excess[element], 0)
        fall[element] = under_fall + np.maximum(-excess[element], 0)
    return rise, fall, excess


def depths(order: Order, simplices: Sequence[Simplex]) -> NDArray:
    r"""How many exponentials each coordinate adds and subtracts: $a_v$ and $b_v$.

    $a_v$ is the highest position in $A$, from 1, of an element at or below $v$, or 0. The root has
    $|A| + 1$. The same goes for $b_v$ and $B$.

    Returns:
        Shape `(2, size, n + 1)`, for a and b, with the root last.
    """
    size, count = len(simplices), len(order)
    listed = np.array([first + second for first, second in simplices]).reshape(size, count)
    places = np.argsort(listed, axis=1).T + 1
    lengths = np.array([len(first) for first, _ in simplices])
    found = np.empty((count + 1, 2, size), dtype=np.int64)
    found[:-1, 0] = np.where(places <= lengths, places, 0)
    found[:-1, 1] = np.maximum(places - lengths, 0)
    found[-1] = lengths + 1, count - lengths + 1
    for lower, upper in order.covers:
        np.maximum(found[upper], found[lower], out=found[upper])
    return found.transpose(1, 2, 0)


def noise_in_simplex(depth: NDArray, exponentials: NDArray) -> NDArray:
    r"""K-norm noise at $\varepsilon = 1$, given its simplex.

    $$ y_v = (E_1 + \dots + E_{a_v}) - (E'_1 + \dots + E'_{b_v}) $$

    This is a Gamma($n + 2$) radius times a uniform point of the simplex.

    Args:
        depth: From `depths`.
        exponentials: Shape `(size, n + 2)`: first the $|A| + 1$ of the $E$, then the $E'$. Python
            integers in an array of objects stay exact.

    Returns:
        Shape `(size, n + 1)`, with the root last.
    """
    added, subtracted = depth
    sums = np.cumsum(np.concatenate([exponentials[:, :1] * 0, exponentials], axis=1), axis=1)
    start = added[:, -1:]

    def sum_to(count: NDArray) -> NDArray:
        return np.take_along_axis(sums, count, axis=1)

    return sum_to(added) - (sum_to(start + subtracted) - sum_to(start))


def squared_noise(depth: NDArray) -> NDArray:
    r"""$E y_v^2 = a_v + b_v + (a_v - b_v)^2$, given the simplex, at $\varepsilon = 1$."""
    added, subtracted = depth
    return added + subtracted + (added - subtracted) ** 2
