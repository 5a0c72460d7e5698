"""The hash partition of node pairs into groups, and the pairs that each hybrid subgraph holds.

A hybrid subgraph holds the graph's edges of one group, padded with all pairs of some other groups.
A pair u < v is identified by its rank in lexicographic order, and a graph by its edges' ranks.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_int

Hash = Literal["md5", "sha1", "sha256"]
Draw = Literal["fixed", "bernoulli"]
BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]


def pair_group(u: int, v: int, *, num_nodes: int, groups: int, hash: Hash = "md5") -> int:
    r"""The group of a node pair, whether or not it is an edge.

    $$ g(u, v) = \mathrm{hash}(n u + v) \bmod T, \qquad u < v $$

    The hash reads the number as Python's `hex` writes it, and its digest is a big-endian integer.

    Args:
        u: A node, counted from 0.
        v: Another node. The order of the two does not matter.
        num_nodes: $n$.
        groups: $T$.
        hash: "md5", "sha1" or "sha256".
    """
    check_choice("hash", hash, Hash)
    num_nodes = check_int("num_nodes", num_nodes)
    u, v = check_int("u", u, least=0, below=num_nodes), check_int("v", v, least=0, below=num_nodes)
    if u == v:
        raise InputError(f"`u` and `v` are both {u}, and a self-loop has no group. Give two nodes.")
    return _digest(num_nodes * min(u, v) + max(u, v), hash) % check_int("groups", groups)


def _digest(number: int, hash: Hash) -> int:
    digest = hashlib.new(hash, hex(number).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest, "big")


def count_pairs(num_nodes: int) -> int:
    """How many pairs the nodes make."""
    return num_nodes * (num_nodes - 1) // 2


def pair_rank(u: IntArray, v: IntArray, num_nodes: int) -> IntArray:
    """The ranks of pairs of distinct nodes, in either order."""
    low, high = np.minimum(u, v), np.maximum(u, v)
    return low * (2 * num_nodes - low - 1) // 2 + high - low - 1


def merge_columns(edge_index: IntArray, num_nodes: int) -> tuple[IntArray, IntArray, IntArray]:
    """Read an `edge_index` as an undirected graph without repeats or self-loops.

    Returns:
        The sorted ranks of its edges; the first column of each; and, with shape `(2, columns)`,
        every column that is no self-loop above the first column of the same edge.
    """
    u, v = edge_index
    (columns,) = (u != v).nonzero()
    ranks = pair_rank(u, v, num_nodes)[columns]
    edges, first = np.unique(ranks, return_index=True)
    rows = columns[first]
    return edges, rows, np.array([columns, rows[edges.searchsorted(ranks)]])


@lru_cache(maxsize=32)
def pair_ends(num_nodes: int) -> IntArray:
    """The nodes u and v of every pair, shape `(2, pairs)`."""
    return np.stack(np.triu_indices(num_nodes, 1))


def rank_ends(ranks: IntArray, num_nodes: int) -> IntArray:
    """The nodes u < v of these pairs, shape `(2, ranks)`, without listing all the others."""
    nodes = np.arange(num_nodes)
    first_ranks = pair_rank(nodes, nodes + 1, num_nodes)
    u = first_ranks.searchsorted(ranks, side="right") - 1
    return np.array([u, ranks - first_ranks[u] + u + 1])


def as_pairs(ranks: IntArray, num_nodes: int) -> tuple[tuple[int, int], ...]:
    """Convert ranks to node pairs (u, v)."""
    return tuple((u, v) for u, v in pair_ends(num_nodes)[:, ranks].T.tolist())


@lru_cache(maxsize=1024)
def _pair_groups(num_nodes: int, groups: int, hash: Hash) -> NDArray[np.unsignedinteger]:
    u, v = pair_ends(num_nodes)
    numbers = (num_nodes * u + v).tolist()
    found = [_digest(number, hash) % groups for number in numbers]
    return np.array(found, dtype=np.min_scalar_type(groups))  # A data set has many sizes to cache.


def floor_share(share: float, count: Any) -> Any:
    """The floor of `share * count`, as in decimals: 0.29 of 100 is 29, where floats give 28."""
    return np.floor(share * count + 1e-9).astype(np.int64)


def padding_table(groups: int, padding: float, *, draw: Draw, seed: int) -> BoolArray:
    """Draw $J$: row i marks the other groups whose pairs pad hybrid i."""
    # A hash and not NumPy's generator, whose streams may change between versions.
    stream = hashlib.shake_256(f"padding {seed}".encode()).digest(8 * groups**2)
    noise = (np.frombuffer(stream, ">u8") >> 11).reshape(groups, groups) / 2**53
    np.fill_diagonal(noise, np.inf)
    if draw == "bernoulli":
        return noise < padding
    place = noise.argsort(axis=1, kind="stable").argsort(axis=1)
    return place < min(floor_share(padding, groups), groups - 1)


def checked_table(table: ArrayLike) -> BoolArray:
    """A private copy of a user's padding table."""
    values = np.asarray(table)
    square = values.ndim == 2 and values.shape[0] == values.shape[1] > 0
    if not square or not np.isin(values, (0, 1)).all() or values.diagonal().any():
        raise InputError(
            f"`table` has shape {values.shape}. It must be square, with one row a group, hold only "
            "true and false, and be false on its diagonal."
        )
    return values.astype(bool)


@dataclass(frozen=True, eq=False)
class Partition:
    """The hash and the padding table, which together turn a graph into its hybrids.

    Attributes:
        table: $J$, shape `(groups, groups)`.
        hash: The hash that puts pairs into groups.
    """

    table: BoolArray
    hash: Hash

    @property
    def groups(self) -> int:
        """$T$."""
        return len(self.table)

    def group(self, num_nodes: int) -> IntArray:
        """The group of every pair."""
        return _pair_groups(num_nodes, self.groups, self.hash).astype(np.int64)

    def held(self, num_nodes: int, edges: IntArray, hybrids: IntArray | None = None) -> BoolArray:
        """The pairs in each hybrid, shape `(hybrids, pairs)`: its group's edges and its padding."""
        hybrids = np.arange(self.groups) if hybrids is None else hybrids
        group = self.group(num_nodes)
        held = self.table[hybrids].take(group, axis=1)
        held[:, edges] |= hybrids[:, None] == group[edges]
        return held

    def could_hold(self, num_nodes: int, hybrids: IntArray | None = None) -> BoolArray:
        """The pairs that a hybrid holds in some graph on these nodes."""
        table = self.table | np.eye(self.groups, dtype=bool)
        return (table if hybrids is None else table[hybrids]).take(self.group(num_nodes), axis=1)

    def stored(self) -> dict[str, Any]:
        """The partition as JSON holds it."""
        return {"hash": self.hash, "table": to_hex(self.table)}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "Partition":
        """The inverse of `stored`."""
        check_choice("hash", stored["hash"], Hash)
        return cls(checked_table(from_hex(stored["table"], len(stored["table"]))), stored["hash"])


def to_hex(flags: BoolArray) -> list[str]:
    """Each row as hexadecimal digits, first flag in the highest bit, filled up to whole bytes."""
    return [row.tobytes().hex() for row in np.packbits(flags, axis=1)]


def from_hex(rows: list[str], width: int) -> BoolArray:
    """The inverse of `to_hex`, for rows of `width` flags."""
    packed = [bytes.fromhex(row) for row in rows]
    if not packed or any(len(row) != -(-width // 8) for row in packed):
        raise InputError(f"a row of flags does not hold {width} of them")
    octets = np.array([np.frombuffer(row, np.uint8) for row in packed])
    return np.unpackbits(octets, axis=1, count=width).astype(bool)
